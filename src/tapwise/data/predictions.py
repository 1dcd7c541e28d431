"""Judges saved predictions, one a line."""

from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from tapwise.core import Action, DataError, Screenshot, Step
from tapwise.core.actions import is_number
from tapwise.core.types import Verdict
from tapwise.data.checks import Checker, Line, word
from tapwise.data.lines import parse, read_lines
from tapwise.data.match import Rule, judge
from tapwise.data.reading import Refusals, to_step, warn_of_swipes
from tapwise.data.swipes import Swipes

_FIELDS = ("truth", "prediction", "width", "height")


def match_file(path: Path, rule: Rule = "strict", swipes: Swipes = "finger") -> list[Verdict]:
    """A verdict for each line of `truth`, `prediction`, `width` and `height`. `swipes` describes the truth alone.

    A prediction that is no valid action is a miss. Any other fault of a line is a DataError.
    """
    checker, refusals, verdicts = Checker(None, swipes), Refusals(), []
    for number, text in read_lines(path):
        try:
            row = parse(text)
            step = _recorded(checker, Line(number), row)
        except ValueError as error:
            refusals.add(f"{path}:{number}", str(error))
            continue
        verdicts.append(_verdict(row["prediction"], step, rule))
    refusals.settle()
    if not verdicts:
        raise DataError(f"{path} holds no predictions")
    warn_of_swipes(path, checker)
    return verdicts


def _verdict(prediction: Any, step: Step, rule: Rule) -> Verdict:
    try:
        return judge(Action.from_json(prediction), step, rule)
    except ValueError:
        # A button that no phone has is still the right type of action, and the released code counts it so.
        pressed = isinstance(prediction, dict) and isinstance(prediction.get("button"), str)
        if pressed and word(prediction.get("action")) == "system_button":
            return Verdict(judge(Action("system_button", button="Back"), step, rule).type_match, False)
        return judge(None, step, rule)


def _recorded(checker: Checker, line: Line, row: Any) -> Step:
    if not isinstance(row, dict) or any(key not in row for key in _FIELDS) or not isinstance(row["truth"], dict):
        raise ValueError("a line is an object with 'truth' (an action), 'prediction', 'width' and 'height'")
    size = row["width"], row["height"]
    if not all(is_number(side) and side >= 1 and side == int(side) for side in size):
        raise ValueError(f"'width' and 'height' must be whole numbers of pixels, not {size!r:.60}")
    kept = {key: row[key] for key in ("check_options", "bbox", "candidate_bbox", "ui_tree") if key in row}
    step = checker.step(line, 1, kept | {"action_content": row["truth"], "screenshot": "none"})
    if line.unreadable or step is None:
        raise ValueError(line.unreadable[0].message)
    screenshot = Screenshot(partial(Image.new, "RGB", size))
    screenshot.size = size  # the rules need no more of it, so it is never drawn
    return to_step(step, "", screenshot)
