"""Writes Hydra's override grammar: the layer of quoting inside the shell's."""

import re
from collections.abc import Iterable, Mapping

from tapwise.core import ConfigError

Value = str | int | float | bool | list[str]

_OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.ASCII | re.DOTALL)
_PLAIN_TEXT = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)
_UNQUOTED_VALUE = re.compile(r"[\w/:+.$%*@?|-]*", re.ASCII)


def literal(value: Value) -> str:
    """The text that Hydra reads back as `value`, with its type."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if not isinstance(value, str) or _PLAIN_TEXT.fullmatch(value):
        return str(value)
    # An escaped `${` does not help: the trainers resolve their config in place, which drops the escape.
    if "${" in value or value == "???":
        raise ConfigError(f"{value!r} cannot reach the trainer: its config reads ${{ as a reference and ??? as missing")
    # A backslash is special only in a run that ends at a quote, the closing one included.
    doubled = re.sub(r'\\+(?="|\Z)', lambda run: run[0] * 2, value)
    return '"' + doubled.replace('"', '\\"') + '"'


def parse_extras(extras: Iterable[str]) -> dict[str, str | None]:
    """Keys, with their `+` or `~`, and values in Hydra's grammar. Text that the grammar would refuse is quoted."""
    parsed: dict[str, str | None] = {}
    for extra in extras:
        match = _OVERRIDE.fullmatch(extra)
        if not match or (match[3] is None and match[1] != "~"):
            raise ConfigError(f"--extra takes one Hydra override, such as trainer.total_epochs=5, not {extra!r}")
        prefix, key, value = match.groups()
        if value and not (_UNQUOTED_VALUE.fullmatch(value) or value[0] in "[{'\"" or "${" in value):
            value = literal(value)
        parsed[prefix + key] = value
    return parsed


def merge(settings: Mapping[str, Value], extras: Mapping[str, str | None]) -> dict[str, str | None]:
    """An extra replaces our value, but not our spelling of the key: Hydra wants `+` only on a key that is absent."""
    merged: dict[str, str | None] = {key: literal(value) for key, value in settings.items()}
    spelling = {key.lstrip("+"): key for key in settings}
    return merged | {spelling.get(key.lstrip("+"), key): value for key, value in extras.items()}
