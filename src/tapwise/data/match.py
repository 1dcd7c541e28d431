"""Whether a predicted action does what a recorded one did."""

import math
from collections import Counter

from tapwise.core import Action, Step
from tapwise.core.actions import Box, Point
from tapwise.core.uitree import read_nodes

NEAR = 0.04  # of the screen, for clicks with no box


def match_score(predicted: Action, step: Step) -> float:
    """0 for a mismatch; for a match, up to 1 the closer it is to the recorded action."""
    truth = step.reply.action
    if truth is None or predicted.name != truth.name:
        return 0.0
    if truth.name == "swipe":
        return float(_direction(predicted) == _direction(truth))
    if truth.coordinate and predicted.coordinate:
        sides = zip(predicted.coordinate, truth.coordinate, step.observation.screenshot.size, strict=True)
        distance = math.hypot(*((a - b) / side for a, b, side in sides))
        box = _target(step, truth.coordinate)
        return 1 / (1 + distance) if (_holds(box, predicted.coordinate) if box else distance <= NEAR) else 0.0
    if truth.text is not None and predicted.text is not None:
        score = 1.0 if predicted.text == truth.text else _word_f1(predicted.text, truth.text)
        return score if score > 0.5 else 0.0
    return float((predicted.button, predicted.status) == (truth.button, truth.status))


def _target(step: Step, point: Point) -> Box | None:
    """The smallest box under the point, of those that cover at most half the screen."""
    tree, (width, height) = step.observation.tree, step.observation.screenshot.size
    boxes = [*step.boxes, *(node.box for node in (read_nodes(tree) if tree else ()) if node.clickable)]
    return min((b for b in boxes if _holds(b, point) and _area(b) <= width * height / 2), key=_area, default=None)


def _holds(box: Box, point: Point) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _direction(swipe: Action) -> str:
    (x1, y1), (x2, y2) = swipe.points
    if abs(x2 - x1) > abs(y2 - y1):
        return "right" if x2 > x1 else "left"
    return "down" if y2 > y1 else "up" if y2 < y1 else "still"


def _word_f1(one: str, other: str) -> float:
    a, b = Counter(one.lower().split()), Counter(other.lower().split())
    return 2 * (a & b).total() / max(1, a.total() + b.total())
