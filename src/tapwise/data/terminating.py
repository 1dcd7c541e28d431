"""Appends the `terminate` step that recordings of people lack."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tapwise.core import Action
from tapwise.data.checks import Checker, Line

log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(.*_)(\d{1,9})(\.\w+)")


def terminate_step(screenshot: str) -> dict[str, Any]:
    content = Action("terminate").to_json()
    return {"action_content": content, "check_options": content, "screenshot": screenshot}


def terminated(path: Path, lines: Iterable[Line], checker: Checker) -> Iterator[Line]:
    """Successful episodes end on the screen after their last action, or on their last screen if there is none."""
    repeated = 0
    for line in lines:
        if line.success and line.steps and not line.terminates:
            last = line.steps[-1].row["screenshot"]
            for name in [*_following(last, len(line.steps)), last]:
                trial = Line(line.number)
                if (step := checker.step(trial, len(line.steps) + 1, terminate_step(name))) and not trial.unreadable:
                    line.steps.append(step)
                    line.row["steps"].append(step.row)
                    repeated += name == last
                    break
        yield line
    if repeated:
        log.warning(
            "%s: %d episodes have no screenshot after their last action, so terminate is shown the one before it",
            path,
            repeated,
        )


def _following(name: str, steps: int) -> list[str]:
    """AndroidControl's screenshots are ID_0.png to ID_N.png, for N actions."""
    match = _NUMBERED.fullmatch(name)
    return [f"{match[1]}{steps:0{len(match[2])}}{match[3]}"] if match and int(match[2]) == steps - 1 else []
