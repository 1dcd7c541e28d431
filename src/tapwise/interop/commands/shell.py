"""Writes POSIX shell text. Every word that a user chose goes through `quote`."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tapwise.core import ConfigError

UNVERIFIED = "Nothing was started. A printed command is not a verified run."


@dataclass(frozen=True)
class Command:
    text: str
    notes: tuple[str, ...]

    @property
    def one_line(self) -> str:
        # Safe because `quote` lets no line break through, and no line relies on its break to end a statement.
        return re.sub(r"( \\)?\n *", " ", self.text)


def command(steps: Iterable[str], notes: Iterable[str]) -> Command:
    """Each step runs only if the one before it succeeded."""
    return Command(" &&\n".join(steps), (*notes, UNVERIFIED))


def quote(word: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", word):
        raise ConfigError(f"{word!r} holds a control character or bytes that are not UTF-8")
    return shlex.quote(word)


def call(program: str, arguments: Iterable[str]) -> str:
    """A line for each of the arguments, which are quoted already."""
    return " \\\n  ".join([program, *arguments])


def flags(values: Mapping[str, str | int | bool | None]) -> list[str]:
    """Arguments for argparse, which takes a value that starts with a dash only after `=`."""
    return [
        name if value is True else f"{name}{'=' if str(value).startswith('-') else ' '}{quote(str(value))}"
        for name, value in values.items()
        if value is not None and value is not False
    ]
