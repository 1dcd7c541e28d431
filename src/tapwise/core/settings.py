"""The base of every settings table: strict, frozen, and with errors that name the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tapwise.core.errors import ConfigError


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, or all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(choices)}"


def assign(table: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Set dotted keys in nested tables."""
    for key, value in overrides.items():
        *parents, last = key.split(".")
        inner = table
        for parent in parents:
            if not isinstance(inner := inner.setdefault(parent, {}), dict):
                raise ConfigError(f"cannot set {key}: {parent} is not a table")
        inner[last] = value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (unknown := [key for key in values if key not in cls.model_fields]):
            raise ValueError("; ".join(f"unknown key {key!r}, {suggest(key, cls.model_fields)}" for key in unknown))
        return values

    @classmethod
    def parse(cls, values: Any, source: str) -> Self:
        """Validate, reporting every problem as a ConfigError that starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            lines = []
            for problem in error.errors():
                where = ".".join(map(str, problem["loc"]))
                text = problem["msg"].removeprefix("Value error, ")
                if problem["type"] not in ("value_error", "missing"):
                    text += f", not {problem['input']!r:.60}"
                lines.append(": ".join(filter(None, [source, where, text])))
            raise ConfigError("\n".join(lines)) from None
