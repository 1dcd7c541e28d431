"""Whether a predicted action does what a recorded one did."""

import re
import unicodedata
from collections import Counter
from typing import Literal, get_args

from tapwise.core import Action, ConfigError, Step
from tapwise.core.actions import Box, Point, direction
from tapwise.core.types import Verdict
from tapwise.core.uitree import read_nodes
from tapwise.data import released
from tapwise.data.geometry import NEAR, area, distance, holds

Rule = Literal["strict", "ui-s1-eval", "ui-s1-train", "word-f1"]
RELEASED = ("ui-s1-eval", "ui-s1-train")

# Thai, kana and Han are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def judge(predicted: Action | None, step: Step, rule: Rule = "strict") -> Verdict:
    """Compare a prediction, in the screenshot's pixels, with a recorded step. None is a reply with no action."""
    if rule not in get_args(Rule):
        raise ConfigError(f"the rule must be one of {', '.join(get_args(Rule))}, not {rule!r}")
    truth = step.reply.action
    if predicted is None or truth is None:
        return Verdict(False, False)
    if rule not in RELEASED:
        return Verdict(predicted.name == truth.name, match_score(predicted, step, rule == "word-f1") > 0)
    matcher = released.evaluation if rule == "ui-s1-eval" else released.training
    return matcher(predicted, truth, step)


def match_score(predicted: Action, step: Step, word_f1: bool = False) -> float:
    """The strict rule: 0 for a mismatch; for a match, up to 1 the closer it is to the recorded action."""
    truth = step.reply.action
    if truth is None or predicted.name != truth.name:
        return 0.0
    if truth.name == "swipe":
        return float(direction(*predicted.points) == direction(*truth.points))
    if truth.coordinate and predicted.coordinate:
        apart = distance(predicted.coordinate, truth.coordinate, step.observation.screenshot.size)
        box = target(step, truth.coordinate)
        return 1 / (1 + apart) if (holds(box, predicted.coordinate) if box else apart <= NEAR) else 0.0
    if truth.text is not None and predicted.text is not None:
        if plain(predicted.text) == plain(truth.text):
            return 1.0
        score = _word_f1(predicted.text, truth.text) if word_f1 else 0.0
        return score if score > 0.5 else 0.0
    return float((predicted.button, predicted.status) == (truth.button, truth.status))


def target(step: Step, point: Point) -> Box | None:
    """The smallest box under the point, of those that cover at most half the screen."""
    tree, (width, height) = step.observation.tree, step.observation.screenshot.size
    boxes = [*step.boxes, *(node.box for node in (read_nodes(tree) if tree else ()) if node.clickable)]
    return min((b for b in boxes if holds(b, point) and area(b) <= width * height / 2), key=area, default=None)


def plain(text: str) -> str:
    """Without differences of Unicode form, case and spacing. Powers and fractions stay, so 10² is not 102."""
    letters = (c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKD", c) for c in text)
    return " ".join(unicodedata.normalize("NFC", unicodedata.normalize("NFD", "".join(letters)).casefold()).split())


def _word_f1(one: str, other: str) -> float:
    a, b = (Counter(_WORD.findall(plain(text))) for text in (one, other))
    return 2 * (a & b).total() / max(1, a.total() + b.total())
