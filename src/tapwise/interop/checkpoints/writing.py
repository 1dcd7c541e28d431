"""The folder that a merge writes, which appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapwise.core import CheckpointError
from tapwise.core.files import PARTIAL, atomic


def check_target(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CheckpointError(f"{target} exists and is not an empty folder; choose another --target-dir")
    if not (home := _nearest(target)).is_dir():
        raise CheckpointError(f"cannot make {target}: {home} is not a folder")


def _nearest(target: Path) -> Path:
    return next(path for path in (target, *target.parents) if path.exists())


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, on the target's disk and under a name that is nobody else's."""
    with tempfile.TemporaryDirectory(PARTIAL, f".{target.name}.", _nearest(target)) as scratch:
        with atomic(done := Path(scratch, "model")) as folder:
            folder.mkdir()
            yield folder
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            done.rename(target)
        elif any(path != done.parent for path in target.iterdir()):
            raise CheckpointError(f"something else wrote to {target} during the merge")
        else:  # an empty folder may be a mount point, which cannot be replaced
            for path in sorted(done.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)
