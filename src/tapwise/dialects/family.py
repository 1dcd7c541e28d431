"""What the dialects of other model families share: from actions to a table of forms, and back."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tapwise.core import Action, Reply
from tapwise.core.actions import ARGUMENTS, POINTS, Point, direction, is_number
from tapwise.core.thinking import without_block
from tapwise.dialects.base import Dialect
from tapwise.dialects.forms import Form, Values, read_form, word
from tapwise.dialects.geometry import Size, finger_path
from tapwise.dialects.syntax import Fields, without_markers, without_tags

MAX_REPLY = 100_000  # characters
_SAMPLE_TEXT = {"type": "some text", "open": "Clock", "key": "volume_up", "answer": "the answer"}


class Family(Dialect):
    """A pixel is `value * side / grid`. With a grid of 0, values are pixels of the resized screenshot."""

    forms: ClassVar[Sequence[Form]]
    reply_format: ClassVar[str]  # as the system message explains it
    patch: ClassVar[int | None] = 28
    finishes_to_answer: ClassVar[bool] = False  # whether one call both answers and ends the task

    @abstractmethod
    def _call(self, fields: Fields) -> str:
        """The action alone, as the model spells it."""

    @abstractmethod
    def _reply(self, thought: str, fields: Fields) -> str: ...

    @abstractmethod
    def _read(self, text: str) -> tuple[str, Fields]:
        """The thought and the action's fields, or ValueError."""

    def write(self, action: Action, thought: str, size: Size) -> str:
        text = self._reply(without_tags(thought), self._fields(action, size))
        back = self.parse(text, size).action
        if back is None or (back.name, back.text) != (action.name, action.text):
            raise self._refusal(action)
        return text

    def parse(self, text: str, size: Size) -> Reply:
        if len(text) > MAX_REPLY:
            return Reply(None, text=text, error=f"the reply is longer than {MAX_REPLY:,} characters")
        try:
            thought, fields = self._read(without_markers(text))
            action = self._action(*read_form(self.forms, fields), size)
            return Reply(action, thought, text, final=self.finishes_to_answer and action.name == "answer")
        except (ValueError, RecursionError) as error:
            return Reply(None, text=text, error=str(error))

    def _extent(self, size: Size) -> Size:
        """The model's coordinates for the bottom right corner."""
        grid = self.settings.grid
        return (grid, grid) if grid else self._resized_size(size)

    def _point(self, point: Point, size: Size) -> list[int]:
        return [
            min(max(round(v * extent / side), 0), extent)
            for v, side, extent in zip(point, size, self._extent(size), strict=True)
        ]

    def _pixels(self, given: Any, size: Size) -> Point:
        """A point, or the centre of a box. One unit of slack lets a model on a grid of 999 say 1000."""
        width, height = extent = self._extent(size)
        if not (isinstance(given, list) and len(given) in (2, 4)):
            raise ValueError("a position is two or four numbers")
        if not all(is_number(v) and 0 <= v <= extent[i % 2] + 1 for i, v in enumerate(given)):
            raise ValueError(f"coordinates run from (0, 0) to ({width}, {height})")
        x, y = (min(round((given[i] + given[i - 2]) / 2 * size[i] / extent[i]), size[i] - 1) for i in (0, 1))
        return x, y

    def _reaches(self, vertical: bool, size: Size) -> dict[str, float]:
        """How far the finger goes, in pixels, when a reply gives a direction and no end."""
        return {"medium": size[vertical] / 3}

    def _paths(self, start: Point, way: str, size: Size) -> dict[str | None, tuple[Point, Point]]:
        reaches = self._reaches(way in ("up", "down"), size)
        return {reach: finger_path(start, way, length, size) for reach, length in reaches.items()}

    def _values(self, action: Action, size: Size) -> Values:
        values = {key: self._point(v, size) if key in POINTS else v for key, v in action.to_json().items()}
        if action.coordinate:
            values["x"], values["y"] = values["coordinate"]
        if action.name == "swipe" and (way := direction(*action.points)) != "still":
            paths, length = self._paths(action.points[0], way, size), math.dist(*action.points)
            values["direction"] = way
            values["reach"] = min(paths, key=lambda reach: abs(math.dist(*paths[reach]) - length))
        return values

    def _fields(self, action: Action, size: Size) -> Fields:
        values = self._values(action, size)
        for form in self.forms:
            if form.writes(action) and form.needs <= values.keys():
                return form.fill(values)
        raise self._refusal(action)

    def _refusal(self, action: Action) -> ValueError:
        return ValueError(f"the {self.settings.name} dialect cannot express {action.to_json()!s:.200}")

    def _action(self, name: str, values: Values, size: Size) -> Action:
        if "x" in values:
            values["coordinate"] = [values["x"], values["y"]]
        values |= {key: self._pixels(values[key], size) for key in POINTS if key in values}
        if "direction" in values:
            paths = self._paths(values.get("coordinate", (size[0] // 2, size[1] // 2)), values["direction"], size)
            if (reach := word(values.get("reach", "medium"))) not in paths:
                raise ValueError(f"a swipe's distance is one of {', '.join(map(str, paths))}")
            values["coordinate"], values["coordinate2"] = paths[reach]
        return Action(name, **{key: values.get(key) for key in ARGUMENTS[name]})

    def _format(self) -> str:
        return without_block(self.reply_format) if self.settings.thinking is False else self.reply_format

    def _system(self, size: Size) -> str:
        """Each action is offered as an example that the writer itself made."""
        (width, height), (right, bottom) = size, self._extent(size)
        lines = []
        for form in self.forms:
            if form.help:
                sample = {"coordinate": (width / 2, height * 0.7), "coordinate2": (width / 2, height * 0.3)}
                arguments = {**sample, "text": _SAMPLE_TEXT.get(form.action), "button": "Back", **form.implies}
                action = Action.from_json({"action": form.action, **arguments})
                lines.append(f"- {form.help}: {self._call(form.fill(self._values(action, size)))}")
        return (
            "You operate a phone to reach the user's goal, one action at a time. Coordinates run from (0, 0) at the "
            f"top left of the screenshot to ({right}, {bottom}) at the bottom right.\n\n"
            f"Reply in this form:\n{self._format()}\n\nThe actions, each with an example:\n" + "\n".join(lines)
        )
