"""JSON Lines, read and written one line at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from tapwise.core import ConfigError, DataError
from tapwise.core.files import PARTIAL

MAX_LINE = 64 << 20  # characters


def episode_file(path: Path) -> Path:
    """An output folder stands for its episodes."""
    if not path.is_dir():
        return path
    if not (own := path / "episodes.jsonl").exists() and (others := sorted(p.name for p in path.glob("*.jsonl"))):
        raise DataError(f"{path} has no episodes.jsonl; name one of its files: {', '.join(others[:10])}")
    return own


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise DataError(f"{path}:{number}: the line is longer than {MAX_LINE:,} characters")
                if number == 1 and line.strip() in ("[", "[{"):
                    raise DataError(
                        f"{path} is one JSON array; JSON Lines has an object a line: `jq -c '.[]'` converts"
                    )
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def parse(text: str | bytes) -> Any:
    """Raises ValueError, and nothing else, for what is not JSON."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def create(path: Path) -> TextIO:
    # Half a surrogate pair, which JSON allows and UTF-8 does not, goes back to being an escape.
    return path.open("w", encoding="utf-8", newline="\n", errors="backslashreplace")


def write_line(file: TextIO, row: Any) -> None:
    file.write(json.dumps(row, ensure_ascii=False) + "\n")


@contextmanager
def whole_or_nothing(path: Path, *inputs: Path) -> Iterator[Path]:
    """Yields a name to write a file or folder under. Replaces a file, but no input and no folder in use."""
    path = path.resolve()
    for source in inputs:
        if source.resolve().is_relative_to(path):
            raise ConfigError(f"writing {path} would overwrite {source}; choose another name")
    if path.is_dir() and any(path.iterdir()):
        raise ConfigError(f"{path} is a folder that is not empty; choose another name")
    if path == Path.cwd():
        raise ConfigError(f"{path} is the working directory, which cannot be replaced; name a folder inside it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    with TemporaryDirectory(PARTIAL, f"{path.name}.", path.parent) as scratch:
        yield (partial := Path(scratch, "new"))
        if path.is_dir():
            path.rmdir()
        partial.replace(path)
