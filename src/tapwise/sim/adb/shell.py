"""Interprets a shell line against a table of Python functions and files in memory. Nothing reaches the host."""

import posixpath
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from tapwise.sim.adb.files import MAX_BYTES, Files
from tapwise.sim.adb.syntax import MAX_DEPTH, Call, Piece, Pipeline, Script, ShellError, Word, parse

MAX_CALLS = 1000
MAX_EXPANDED = 1 << 20
STDOUT, STDERR = 1, 2

Result = tuple[str | bytes, int]
Command = Callable[[Any], Result]
_Sink = Callable[[bytes], object]
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


class Argv(list[str]):
    """A command's name and arguments, with what was piped to it."""

    stdin = b""


class CommandError(Exception):
    """Ends a command with a line on stderr."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class _Exit(Exception):
    pass


class _Streams(NamedTuple):
    stdin: bytes
    out: _Sink
    err: _Sink


def encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="replace")


def run(line: str, commands: Mapping[str, Command], files: Files) -> tuple[list[tuple[int, bytes]], int]:
    """What was written to each stream, in order, and the exit status."""
    chunks: list[tuple[int, bytes]] = []
    shell = _Shell(commands, files)
    streams = _Streams(b"", lambda data: chunks.append((STDOUT, data)), lambda data: chunks.append((STDERR, data)))
    try:
        shell.subshell(parse(line), streams)
    except ShellError as error:
        return [*chunks, (STDERR, encoded(f"/system/bin/sh: {error}\n"))], 1
    return chunks, shell.status


class _Shell:
    def __init__(self, commands: Mapping[str, Command], files: Files) -> None:
        self.commands, self.files = commands, files
        self.variables = {"HOME": "/", "EXTERNAL_STORAGE": "/sdcard", "0": "/system/bin/sh", "#": "0", "$": "4242"}
        self.status = self.calls = self.written = self.expanded = self.depth = 0

    def subshell(self, script: Script, streams: _Streams) -> None:
        outer = dict(self.variables)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ShellError("nested too deeply")
        try:
            self.script(script, streams)
        except _Exit:
            pass
        finally:
            self.variables, self.depth = outer, self.depth - 1

    def script(self, script: Script, streams: _Streams) -> None:
        for joiner, negated, calls in script:
            if (joiner == "&&" and self.status) or (joiner == "||" and not self.status):
                continue
            stdin, before = streams.stdin, self.status
            for call in calls[:-1]:
                piped = bytearray()
                self.subshell(_alone(call), _Streams(stdin, piped.extend, streams.err))
                stdin, self.status = bytes(piped), before
            try:
                self.call(calls[-1], streams._replace(stdin=stdin))
            except OSError as error:
                streams.err(encoded(f"/system/bin/sh: {error.strerror}\n"))
                self.status = 1
            if negated:
                self.status = int(not self.status)

    def call(self, call: Call, streams: _Streams) -> None:
        self.calls += 1
        if self.calls > MAX_CALLS:
            raise ShellError(f"more than {MAX_CALLS} commands in one line")
        words, calls = list(call.words), self.calls
        while words and _assigns(words[0][0]):
            name, _, value = self.text(words.pop(0), streams).partition("=")
            self.variables[name] = value
        argv = Argv(field for word in words for field in self.fields(word, streams))
        streams = self.redirected(call, streams)
        if call.group:
            (self.subshell if call.subshell else self.script)(call.group, streams)
        elif argv:
            self.execute(argv, streams)
        elif self.calls == calls:
            self.status = 0

    def redirected(self, call: Call, streams: _Streams) -> _Streams:
        for descriptor, operator, word in call.redirects:
            target, sink = self.text(word, streams), "err" if descriptor == STDERR else "out"
            changed: dict[str, Any]
            if operator == "<":
                changed = {"stdin": self.files.read(target)}
            elif operator == ">&":
                changed = {sink: streams.err if target == "2" else streams.out}
            else:
                self.files.write(target, b"", append=operator == ">>")
                changed = {sink: partial(self.files.write, target, append=True)}
            streams = streams._replace(**changed)
        return streams

    def execute(self, argv: Argv, streams: _Streams) -> None:
        name = argv[0].removeprefix("/system/bin/")
        if name in self.commands:
            argv[0], argv.stdin = name, streams.stdin
            try:
                output, self.status = self.commands[name](argv)
                sink = streams.out
            except CommandError as error:
                output, self.status, sink = f"{error}\n", error.status, streams.err
            except OSError as error:
                output, self.status, sink = f"{name}: {error.strerror}\n", 1, streams.err
            self.written += len(output)
            if self.written > MAX_BYTES:
                raise ShellError(f"more than {MAX_BYTES:,} bytes of output")
            sink(encoded(output))
        elif name in ("sh", "su") and len(argv) > 2:
            if argv[1] == "-c":
                self.subshell(parse(argv[2], self.depth), streams)
            else:
                words = [[Piece("text", word, True)] for word in argv[2:]]
                self.subshell(_alone(Call(words)), streams)
        elif name == "exit":
            self.status = int(argv[1]) % 256 if argv[1:] and re.fullmatch("[0-9]{1,9}", argv[1]) else self.status
            raise _Exit
        else:
            streams.err(encoded(f"/system/bin/sh: {argv[0]}: inaccessible or not found\n"))
            self.status = 127

    def value(self, piece: Piece, streams: _Streams) -> str:
        if not isinstance(piece.value, str):
            captured = bytearray()
            self.subshell(piece.value, streams._replace(out=captured.extend))
            value = captured.decode(errors="replace").rstrip("\n")
        elif piece.kind == "variable":
            value = str(self.status) if piece.value == "?" else self.variables.get(piece.value, "")
        else:
            value = piece.value
        self.expanded += len(value)
        if self.expanded > MAX_EXPANDED:
            raise ShellError("Argument list too long")
        return value

    def text(self, word: Word, streams: _Streams) -> str:
        return "".join(self.value(piece, streams) for piece in word)

    def fields(self, word: Word, streams: _Streams) -> list[str]:
        """An unquoted substitution is split at blanks, and an unquoted pattern names files."""
        fields: list[str | None] = [None]
        wild = False
        for piece in word:
            value = self.value(piece, streams)
            wild |= not piece.quoted and any(char in value for char in "*?[")
            first, *rest = [value] if piece.quoted or piece.kind == "text" else re.split("[ \t\n]+", value)
            if first or piece.quoted:
                fields[-1] = (fields[-1] or "") + first
            fields += [part or None for part in rest]
        if word == [Piece("text", "~", False)]:
            return [self.variables["HOME"]]
        return [path for field in fields if field is not None for path in (self.glob(field) if wild else [field])]

    def glob(self, pattern: str) -> list[str]:
        folder, name = posixpath.split(pattern)
        found = [posixpath.join(folder, entry) for entry in self.files.names(folder) if fnmatchcase(entry, name)]
        return found or [pattern]


def _assigns(piece: Piece) -> bool:
    return piece.kind == "text" and not piece.quoted and bool(_ASSIGNMENT.match(str(piece.value)))


def _alone(call: Call) -> Script:
    return [Pipeline(";", False, [call])]
