"""The `tapwise` dialect: reasoning, then one call on the last line, such as `click(500,437)`.

The prompt runs system, goal, screenshot, UI tree, history, so rollouts with different histories share its costly part.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from tapwise.core import Action, ConfigError, Observation, Reply, Screenshot, Step
from tapwise.core.actions import ARGUMENTS, CHOICES, POINTS, Point, is_number
from tapwise.core.types import Message, Prompt
from tapwise.dialects.base import STEP_HINT, Dialect, DialectSettings
from tapwise.dialects.trees import list_nodes

_PLACEHOLDERS = {"coordinate": "x,y", "coordinate2": "x2,y2", "text": '"text"', "time": "seconds"} | {
    key: "|".join(map(json.dumps, choices)) for key, choices in CHOICES.items()
}
_SYSTEM = (
    "You operate a phone to reach the user's goal. Say briefly what to do next and why, then give one action on "
    "the last line. Coordinates run from 0 to {last}, left to right and top to bottom. A swipe is the finger's "
    "path. The actions:\n"
) + "\n".join(f"{name}({','.join(_PLACEHOLDERS[key] for key in keys)})" for name, keys in ARGUMENTS.items())
_CALL = re.compile(r"(\w+)\((.*)\)")
_WRAPPERS = ("</think>", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")
_STRING_OR_WRAPPER = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|' + "|".join(map(re.escape, _WRAPPERS)))


class NativeDialect(Dialect):
    def __init__(self, settings: DialectSettings) -> None:
        super().__init__(settings)
        if not self.settings.grid:
            raise ConfigError("the tapwise dialect has no pixel coordinates: dialect.grid must be at least 10")

    def prompt(self, observation: Observation, history: Sequence[Step]) -> Prompt:
        settings, size = self.settings, observation.screenshot.size
        parts: list[str | Screenshot] = [observation.goal, self.resized(observation.screenshot)]
        tree = observation.tree if settings.tree else None
        lines = list_nodes(tree, lambda point: self._point(point, size)) if tree else []
        past = [(s.observation.screenshot, action) for s in self.recent(history) if (action := s.reply.action)]
        if past:
            lines.append("Last actions:")
        for index, (screenshot, action) in enumerate(past):
            if len(past) - index < settings.images:
                parts += ["\n".join(lines), self.resized(screenshot)]
                lines = []
            lines.append(self.write(action, "", screenshot.size))
        if observation.instruction:
            lines.append(STEP_HINT + observation.instruction)
        if lines:
            parts.append("\n".join(lines))
        system = _SYSTEM.format(last=settings.grid - 1) if settings.system_prompt is None else settings.system_prompt
        user = Message("user", tuple(parts))
        return (Message("system", (system,)), user) if system else (user,)

    def write(self, action: Action, thought: str, size: tuple[int, int]) -> str:
        arguments = [
            self._point(value, size) if key in POINTS else json.dumps(value, ensure_ascii=False)
            for key, value in ((key, getattr(action, key)) for key in ARGUMENTS[action.name])
        ]
        call = f"{action.name}({','.join(arguments)})"
        return f"{thought.strip()}\n{call}" if thought.strip() else call

    def parse(self, text: str, size: tuple[int, int]) -> Reply:
        bare = _STRING_OR_WRAPPER.sub(lambda match: match[1] or "\n", text).strip()
        thought, _, last = bare.removeprefix("<think>").rpartition("\n")
        try:
            return Reply(self._action(last.strip(), size), thought.strip(), text)
        except (json.JSONDecodeError, RecursionError):
            return Reply(None, text=text, error="the action's arguments are not numbers and quoted strings")
        except ValueError as error:
            return Reply(None, text=text, error=str(error))

    def _action(self, line: str, size: tuple[int, int]) -> Action:
        if not (call := _CALL.fullmatch(line)):
            raise ValueError("the last line is not an action")
        name, values = call[1].lower(), json.loads(f"[{call[2]}]")
        arguments: dict[str, Any] = {}
        for key in ARGUMENTS.get(name, ()):
            if key in POINTS:
                pair, values = values[:2], values[2:]
                if len(pair) < 2 or not all(is_number(v) and 0 <= v < self.settings.grid for v in pair):
                    raise ValueError(f"{name} needs coordinates from 0 to {self.settings.grid - 1}")
                arguments[key] = tuple(
                    int((v + 0.5) * side / self.settings.grid) for v, side in zip(pair, size, strict=True)
                )
            elif values:
                arguments[key] = values.pop(0)
        action = Action(name, **arguments)
        if values:
            raise ValueError(f"{name} was given too many arguments")
        return action

    def _point(self, point: Point, size: tuple[int, int]) -> str:
        grid = self.settings.grid
        return ",".join(str(min(max(int(v * grid / side), 0), grid - 1)) for v, side in zip(point, size, strict=True))
