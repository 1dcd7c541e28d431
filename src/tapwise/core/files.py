"""Writes that a crash cannot leave half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a name to write a file or folder under. It becomes `path` once the block ends well."""
    partial = path.with_name(path.name + PARTIAL)
    remove(partial)
    yield partial
    for file in [partial, *partial.rglob("*")] if durable else []:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
    if path.is_dir():
        remove(path)
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")
