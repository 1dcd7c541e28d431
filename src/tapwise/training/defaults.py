"""A run goes on with the defaults that it began with, whatever they have since become."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tapwise.core.settings import Settings

S = TypeVar("S", bound=Settings)


def _tables(value: Any, key: str) -> dict[str, Settings]:
    """The table, or those of a list, by the start of their dotted keys."""
    entries = {f"{key}.{i}.": entry for i, entry in enumerate(value)} if isinstance(value, list) else {f"{key}.": value}
    return {prefix: entry for prefix, entry in entries.items() if isinstance(entry, Settings)}


def given(table: Settings, prefix: str = "") -> Iterator[str]:
    """The dotted keys that its author set."""
    for name, value in table:
        if name in table.model_fields_set:
            yield prefix + name
        for inner_prefix, inner in _tables(value, prefix + name).items():
            yield from given(inner, inner_prefix)


def filled(table: S, run: S, takes: Callable[[str], bool], prefix: str = "") -> S:
    """The table, with the run's value for each key that it leaves out and that `takes` accepts."""
    values = {}
    for name, value in table:
        key, was = prefix + name, getattr(run, name)
        own, old = _tables(value, key), _tables(was, key)
        if own and own.keys() == old.keys():
            inner = [filled(own[start], old[start], takes, start) for start in own]
            value = inner if isinstance(value, list) else inner[0]
        elif name not in table.model_fields_set and not (own or old or isinstance(was, dict)) and takes(key):
            value = was
        values[name] = value
    return type(table).model_construct(set(table.model_fields_set), **values)


def renamed(table: dict[str, Any]) -> dict[str, Any]:
    """An early run's recipe in today's names: `strict` meant word F1, and points were always pixels."""
    scoring = table.get("eval", {})
    for scored in (scoring, table.get("semi_online", {})):
        if scored.get("rule") == "strict":
            scored["rule"] = "word-f1"
    files = [scoring.get("test_file"), scoring.get("validation_file"), *table.get("data", {}).get("files", ())]
    for file in filter(None, files):
        file.setdefault("coordinates", "pixels")
    return table
