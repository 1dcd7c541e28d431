"""Reads a TOML file of users' own tasks."""

import itertools
import math
import re
import shlex
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from tapwise.core.seeds import SEEDS, Split, derive_seed
from tapwise.core.settings import Settings, suggest
from tapwise.core.toml import read_toml
from tapwise.envs.adb.apps import Apps

MAX_INSTANCES = 100_000  # of one task
_SLOT = re.compile(r"\{\{\s*([^{}]*?)\s*\}\}")
_CLOSED = re.compile(r"""(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*+""", re.DOTALL)  # up to a quote that stays open


class Instance(NamedTuple):
    goal: str
    setup: tuple[str, ...]
    check: str
    expect: str


def _text(value: Any) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"{value!r:.60} must be text or a whole number; put it in quotes")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _fill(text: str, values: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda slot: values[slot[1]], text)


def _fill_line(line: str, values: Mapping[str, str]) -> str:
    """Each value is one literal to the shell. Inside the user's own quotes, they are closed around it."""

    def literal(slot: re.Match[str]) -> str:
        before = line[: slot.start()]
        if re.search(r"\$[(']|`|<<|\\$", before):
            raise ValueError(
                f'{slot[0]} cannot be quoted after $(, $\', `, << or \\; begin with v={slot[0]}; and use "$v"'
            )
        open_quote = _CLOSED.sub("", before, count=1)[:1]
        return open_quote + shlex.quote(values[slot[1]]) + open_quote

    return _SLOT.sub(literal, line)


class TaskSpec(Settings):
    goal: str
    app: str | None = None
    setup: list[str] = Field(default_factory=list)
    max_steps: int = Field(default=20, ge=1)
    check: str = ""
    expect: str | None = None
    judge: bool = False
    split: Literal["train", "validation", "test", "all"] | None = None
    parameters: dict[str, list[dict[str, str]]] = Field(default_factory=dict)  # each choice, by placeholder

    @field_validator("goal")
    @classmethod
    def _worded(cls, goal: str) -> str:
        if not goal.strip():
            raise ValueError("it is empty")
        return goal

    @field_validator("setup", mode="before")
    @classmethod
    def _lines(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("expect", mode="before")
    @classmethod
    def _expected(cls, value: Any) -> str:
        return _text(value)

    @field_validator("split", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("parameters", mode="before")
    @classmethod
    def _choices(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        choices = {}
        for name, values in table.items():
            if not (isinstance(values, list) and values):
                raise ValueError(f"{name!r} must be a list of at least one value")
            choices[name] = [
                {f"{name}.{key}": _text(part) for key, part in value.items()}
                if isinstance(value, dict)
                else {name: _text(value)}
                for value in values
            ]
            if any(choice.keys() != choices[name][0].keys() for choice in choices[name]):
                raise ValueError(f"the values of {name!r} must all be plain, or all be tables with the same keys")
        return choices

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if {bool(self.check.strip()), self.expect is not None} != {not self.judge}:
            raise ValueError("give either `check` and `expect`, or `judge = true`")
        if math.prod(map(len, self.parameters.values())) > MAX_INSTANCES:
            raise ValueError(f"its parameters have more than {MAX_INSTANCES:,} combinations")
        first = {slot: text for choices in self.parameters.values() for slot, text in choices[0].items()}
        for text in (self.goal, *self.setup, self.check, self.expect or ""):
            for slot in _SLOT.findall(text):
                if slot not in first:
                    raise ValueError(
                        f"{slot!r} is no parameter, {suggest(slot, first) if first else 'and it has none'}"
                    )
        for name, parameter in itertools.product(re.findall(r"(?<!\{)\{([\w.]+)\}", self.goal), first):
            if name == parameter:
                raise ValueError(f"write the parameter in double braces: {{{{{name}}}}}")
        self._instance(first)
        return self

    def _instance(self, values: Mapping[str, str]) -> Instance:
        setup, check = tuple(_fill_line(line, values) for line in self.setup), _fill_line(self.check, values)
        return Instance(_fill(self.goal, values).strip(), setup, check, _fill(self.expect or "", values).strip())

    @cached_property
    def instances(self) -> dict[Split, list[Instance]]:
        """No instance is in two splits, unless `split` is `all`. With too few to share out, they are for testing."""
        combinations = itertools.product(*self.parameters.values())
        values = (sorted(pair for choice in chosen for pair in choice.items()) for chosen in combinations)
        # Shuffled by the values alone, so that rewording a goal or a command moves no instance to another split.
        shuffled = sorted(values, key=lambda pairs: derive_seed(*itertools.chain(*pairs)))
        instances = (self._instance(dict(pairs)) for pairs in shuffled)
        every = list({(instance.goal, instance.setup): instance for instance in instances}.values())
        if self.split or len(every) < len(SEEDS):
            return {split: every if (self.split or "test") in (split, "all") else [] for split in SEEDS}
        test, validation = math.ceil(len(every) / 5), math.ceil(len(every) / 10)
        return {
            "test": every[:test],
            "validation": every[test : test + validation],
            "train": every[test + validation :],
        }


class TaskFile(Settings):
    format_version: Literal[1] = 1
    apps: Apps = Field(default_factory=dict)
    tasks: dict[str, TaskSpec] = Field(min_length=1)


class _Lines(dict[str, int]):
    """Where each key stands, or else the table around it."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> int:
        return self[key.rpartition(".")[0]] if key else 1


def read_tasks(path: Path) -> TaskFile:
    table, lines = read_toml(path, "task file")
    return TaskFile.parse(table, str(path), _Lines(lines))
