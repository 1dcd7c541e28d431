"""What a task is: changes that the phone's data must undergo, and a route that makes them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from tapwise.sim.phone import App, Phone

Data = dict[str, dict[str, Any]]
Changes = dict[tuple[str, ...], Any]
BACK = "<back>"  # in a route: press the system's Back button


@dataclass(frozen=True)
class Write:
    """In a route: put this text in the page's field."""

    text: str


@dataclass(frozen=True)
class Part:
    """`changes` maps paths in the data to their wanted values; None removes. `route` lists the labels to tap."""

    changes: Changes
    route: tuple[str | Write, ...]

    def applied(self, data: Data) -> Data:
        data = pickle.loads(pickle.dumps(data))  # a deep copy, many times faster than `deepcopy`
        for (*parents, key), value in self.changes.items():
            table: Any = data
            for parent in parents:
                table = table[parent]
            if value is None:
                table.pop(key, None)
            else:
                table[key] = value
        return data

    def done(self, data: Data) -> bool:
        return all(_at(data, path) == value for path, value in self.changes.items())


def _at(table: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        if (table := table.get(key)) is None:
            break
    return table


class Job:
    """A goal on one phone, with its checker."""

    def __init__(self, phone: Phone, goal: str, *parts: Part) -> None:
        self.goal, self.parts = goal, parts
        self._wanted = phone.data
        for part in parts:
            self._wanted = part.applied(self._wanted)

    def check(self, phone: Phone) -> bool:
        """The wanted changes were made, and no others."""
        return phone.data == self._wanted


@dataclass(frozen=True)
class Template:
    """`make` may adjust the phone's data before it builds the job."""

    make: Callable[[Phone, Random], Job]
    max_steps: int


@dataclass(frozen=True)
class Suite:
    apps: tuple[App, ...]
    templates: dict[str, Template]
