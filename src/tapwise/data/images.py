"""Finds the screenshots that an episode file names."""

import os
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from PIL import Image

from tapwise.core import DataError, Screenshot
from tapwise.data.lines import parse, read_lines

_COUNTER = re.compile(r"[^\d]*\d{1,4}\.\w+")  # such as 0.png or step_0.png, which every episode may have


class Found(NamedTuple):
    path: Path
    screenshot: Screenshot


class Images:
    """A path is relative to `folder`. Under `root`, the longest tail of it that exists and is its alone is taken.

    Only a file's header is read, unless `whole` is set.
    """

    def __init__(self, folder: Path, root: Path | None, whole: bool = False) -> None:
        self._folder, self._root, self._whole = folder, root, whole
        self._names: set[int] = set()  # hashes, as a file may name millions
        self._tails: Counter[int] = Counter()  # how many of those names each tail would stand for
        self.find = lru_cache(1 << 14)(self._find)

    def expect(self, path: Path) -> None:
        """Learn the names in an episode file, so that the order of its lines does not decide which tails are shared."""
        for _, text in read_lines(path) if self._root and path.is_file() else ():  # a pipe can be read only once
            with suppress(ValueError, LookupError, TypeError):  # the checks report what is malformed
                for step in parse(text)["steps"]:
                    self._note(_parts(step["screenshot"]))

    def _note(self, parts: tuple[str, ...]) -> None:
        if hash(parts) not in self._names:
            self._names.add(hash(parts))
            self._tails.update(hash(parts[i:]) for i in range(len(parts)))

    def _find(self, name: str) -> Found:
        """Raises FileNotFoundError for a missing image and ValueError for one that cannot be used."""
        *tails, beside = places(name, self._folder, self._root)
        parts, shared = _parts(name), None
        if tails:
            self._note(parts)
        for cut, path in enumerate(tails):
            if _exists(path):
                if not cut or self._tails[hash(parts[cut:])] == 1:
                    return Found(path, self._read(path))
                shared = path
        if _exists(beside):
            return Found(beside, self._read(beside))
        if shared:
            raise ValueError(f"{name!r} and another screenshot would both be {shared}; keep their folders")
        where = f"under {self._root}" if self._root else "there; set an image root"
        raise FileNotFoundError(f"screenshot {name!r:.300} is not {where}")

    def _read(self, path: Path) -> Screenshot:
        screenshot = Screenshot(path)
        try:
            if screenshot.size and self._whole:
                check_whole(path)
        except DataError as error:
            raise ValueError(str(error)) from None
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        return screenshot


def places(name: str, folder: Path, root: Path | None) -> list[Path]:
    """Where a screenshot may be, best first: the tails of its name under `root`, then beside the file."""
    parts = _parts(name)
    tails = [root.joinpath(*parts[cut:]) for cut in range(len(parts))] if root else []
    if root and tails[1:] and _needs_folder(tails[-2], root):
        tails.pop()
    return [*tails, folder / name.replace("\\", "/")]


def _parts(name: str) -> tuple[str, ...]:
    recorded = PureWindowsPath(name)
    return recorded.parts[bool(recorded.anchor) :]


def _needs_folder(path: Path, root: Path) -> bool:
    """Whether a file of its name in `root` itself is another: its folder is there, or alone names its episode."""
    folder = path.parent
    numbered = _COUNTER.fullmatch(path.name) and re.search(r"\d", folder.name)  # as in ep2/0.png
    return folder.name != root.resolve().name and bool(numbered or os.path.isdir(folder))  # noqa: PTH112


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for a name that is too long)


def relocated(name: str, folder: Path, target: Path) -> str:
    """How a file in `target` must name a screenshot that a file in `folder` finds by a relative path."""
    if folder == target or PureWindowsPath(name).anchor or not _exists(path := folder / name.replace("\\", "/")):
        return name
    return relative(path, target)


def relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def check_whole(source: Path | IO[bytes]) -> tuple[int, int]:
    """The image's size. Raises ValueError if it is cut short or damaged."""
    try:
        with Image.open(source) as image:
            # A PNG's checksums tell as much as decoding it, many times faster.
            image.verify() if image.format == "PNG" else image.load()
            return image.size
    except (OSError, SyntaxError, IndexError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image is cut short or damaged ({type(error).__name__})") from None
