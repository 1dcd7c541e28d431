"""Points and boxes against each other and against the screen."""

import math
from collections.abc import Iterator

from tapwise.core import Action
from tapwise.core.actions import Box, Point

NEAR = 0.04  # of the screen, within which two points match
SLACK = 0.02  # of the screen, by which a recorded point may overshoot its edge


def holds(box: Box, point: Point) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def distance(one: Point, other: Point, size: tuple[int, int]) -> float:
    """With each axis in fractions of its side of the screen."""
    return math.hypot((one[0] - other[0]) / size[0], (one[1] - other[1]) / size[1])


def misplaced(action: Action | None, boxes: tuple[Box, ...], size: tuple[int, int] | None) -> Iterator[tuple[str, str]]:
    """Kinds of problem, with their messages."""
    points = action.points if action else []
    screen = (-SLACK * size[0], -SLACK * size[1], (1 + SLACK) * size[0], (1 + SLACK) * size[1]) if size else None
    name = "the {}x{} screenshot".format(*size) if size else "the screen"
    for x, y in points:
        if 0 < x < 1 and 0 < y < 1:
            yield "coordinate", f"({x}, {y}) looks like fractions of the screen; if it is, set coordinates to 0-1"
        elif (not holds(screen, (x, y))) if screen else min(x, y) < 0:
            yield "coordinate", f"({x}, {y}) is off {name}"
    for box in boxes:
        left, top, right, bottom = box
        if left > right or top > bottom:
            yield "box-place", f"{list(box)} ends before it starts; a box is [x1, y1, x2, y2], not [x, y, w, h]"
        elif 0 <= left < right <= 1 and 0 <= top < bottom <= 1 and area(box) < 1:
            yield "box-place", f"{list(box)} looks like fractions of the screen; boxes are in pixels"
        elif size and points and (right < 0 or bottom < 0 or left > size[0] or top > size[1]):
            yield "box-place", f"{list(box)} is off {name}"
        elif len(points) == 1 and not holds(box, points[0]):
            yield "odd-box", f"{list(box)} does not hold the point {list(points[0])}"
        elif screen and not (holds(screen, (left, top)) and holds(screen, (right, bottom))):
            # Only a warning: real trees give the whole of an element that has scrolled out of view.
            yield "odd-box", f"{list(box)} reaches past {name}"
