"""Writes that a crash cannot leave half done."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tapwise.core.errors import InputError

PARTIAL, _LOCK = ".partial", ".lock"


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


@contextmanager
def claimed(
    folder: Path, marker: str, refusal: InputError, is_ours: Callable[[Path], bool] = Path.is_file
) -> Iterator[None]:
    """Lock an output folder that is new, or whose `marker` file is ours. The lock goes however the process ends."""
    from filelock import FileLock, Timeout  # slow to import, and most commands need none

    names = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name} if folder.exists() else set()
    if names - {_LOCK, marker + PARTIAL} and not is_ours(folder / marker):
        raise refusal
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise type(refusal)(f"another process is writing to {folder}") from None
    with lock:
        yield


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")
