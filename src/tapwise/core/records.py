"""Reads tapwise's own JSON files and lines, and refuses those of a later format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tapwise.core.errors import DataError, InputError

FORMAT_VERSION = 1


def version_problem(record: Mapping[str, Any]) -> str | None:
    """Why a record cannot be read, if its version is the reason. One with no version is of the first."""
    if (version := record.get("format_version")) is None:
        return None
    if type(version) is not int:
        return f"'format_version' must be a whole number, not {version!r:.60}"
    if version > FORMAT_VERSION:
        return f"format version {version} needs a newer tapwise; this one reads up to {FORMAT_VERSION}"
    return None


def parse_record(text: bytes | str, place: object, error: type[InputError] = DataError) -> dict[str, Any]:
    """One JSON object. `place`, such as a file and line, starts the message of the `error`."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise error(f"{place} is damaged: {problem}") from None
    if not isinstance(record, dict):
        raise error(f"{place} is damaged: it is not a JSON object")
    if reason := version_problem(record):
        raise error(f"{place}: {reason}")
    return record


def read_record(path: Path, error: type[InputError] = DataError) -> dict[str, Any]:
    try:
        return parse_record(path.read_bytes(), path, error)
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror}") from None
