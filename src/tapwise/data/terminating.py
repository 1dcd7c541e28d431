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
    """Successful episodes end on the screen after their last action. No other will do: there the task is not done."""
    left = 0
    for line in lines:
        if line.success and line.steps and not line.terminates:
            name, trial = _following(line.steps[-1].row["screenshot"], len(line.steps)), Line(line.number)
            step = checker.step(trial, len(line.steps) + 1, terminate_step(name))
            if step and not trial.unreadable:
                line.steps.append(step)
                line.row["steps"].append(step.row)
            else:
                left += 1
        yield line
    if left:
        log.warning(
            "%s: %d episodes have no screenshot after their last action (ID_N.png for N actions), so they get no "
            "terminate",
            path,
            left,
        )


def _following(name: str, steps: int) -> str:
    """AndroidControl's screenshots are ID_0.png to ID_N.png, for N actions. Empty for other names."""
    match = _NUMBERED.fullmatch(name)
    return f"{match[1]}{steps:0{len(match[2])}}{match[3]}" if match and int(match[2]) == steps - 1 else ""
