"""A family's grammar is a table of forms. Its prompt, its writer and its parser all read that table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tapwise.core import Action
from tapwise.core.actions import CHOICES, OPPOSITE, is_number
from tapwise.dialects.syntax import Fields

# An action's arguments in the model's coordinates. A swipe also has `direction` (the finger's) and `reach`,
# and a point also has `x` and `y`.
Values = dict[str, Any]


@dataclass(frozen=True)
class Slot:
    """A field that carries one of the values."""

    value: str
    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] = lambda given: given
    optional: bool = False
    when: Callable[[Any], bool] = lambda given: True  # otherwise the reply is of a later form


@dataclass(frozen=True)
class Form:
    """One way to spell an action. A form without `help` is understood, but never offered or written."""

    action: str
    fields: Mapping[str, str | Slot]
    help: str = ""
    implies: Mapping[str, Any] = field(default_factory=dict)  # arguments that no field carries

    @property
    def needs(self) -> set[str]:
        return {part.value for part in self.fields.values() if isinstance(part, Slot)}

    def writes(self, action: Action) -> bool:
        """A duration that the form cannot carry is dropped; a button or a status must be the form's own."""
        same = all(getattr(action, key) == value for key, value in self.implies.items() if key in CHOICES)
        return bool(self.help) and self.action == action.name and same

    def fill(self, values: Values) -> Fields:
        return {
            key: part.write(values[part.value]) if isinstance(part, Slot) else part for key, part in self.fields.items()
        }

    def named_by(self, given: Fields) -> bool:
        return all(word(given.get(key)) == part.lower() for key, part in self.fields.items() if isinstance(part, str))

    def lacks(self, given: Fields) -> list[str]:
        return [
            key
            for key, part in self.fields.items()
            if isinstance(part, Slot) and not (part.optional if given.get(key) is None else part.when(given[key]))
        ]


def read_form(forms: Sequence[Form], given: Fields) -> tuple[str, Values]:
    """The action and values of the first form that fits."""
    named = [form for form in forms if form.named_by(given)]
    for form in named:
        if not form.lacks(given):
            slots = [(part, given.get(key)) for key, part in form.fields.items() if isinstance(part, Slot)]
            return form.action, {**form.implies, **{s.value: s.read(value) for s, value in slots if value is not None}}
    if named and any(isinstance(part, str) for part in named[0].fields.values()):
        raise ValueError(f"{named[0].action} needs {' and '.join(named[0].lacks(given))}")
    words = [value for value in given.values() if isinstance(value, str)] or list(given)
    raise ValueError(f"unknown action: {' '.join(words):.80}")


def word(given: Any) -> str | None:
    return given.strip().lower() if isinstance(given, str) else None


def _direction(given: Any) -> str:
    if (direction := word(given)) is None or direction not in OPPOSITE:
        raise ValueError(f"a direction is one of {', '.join(OPPOSITE)}")
    return direction


def _pair(given: Any) -> Any:
    if not (isinstance(given, list) and len(given) == 2):
        raise ValueError("a point is a list of two numbers")
    return given


def _seconds(milliseconds: Any) -> float:
    if not is_number(milliseconds):
        raise ValueError("a duration is a number of milliseconds")
    return milliseconds / 1000


TEXT = Slot("text")
ANSWER = Slot("text", when=lambda given: word(given) != "")  # a blank one only ends the task
POINT, END = Slot("coordinate", read=_pair), Slot("coordinate2", read=_pair)
FINGER = Slot("direction", read=_direction)
SCROLL = Slot("direction", OPPOSITE.__getitem__, lambda given: OPPOSITE[_direction(given)])  # the side to reveal
MILLISECONDS = Slot("time", lambda seconds: round(seconds * 1000), _seconds)
