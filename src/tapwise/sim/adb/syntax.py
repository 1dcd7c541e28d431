"""Parses a shell line: POSIX quoting, lists, pipes, groups, redirects and substitutions, without control flow."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MAX_DEPTH = 16

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"&&|\|\||[;&|\n]")
_REDIRECT = re.compile(r"([0-2]?)(>>|>&|>|<)")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*|[\d?$#!@*-])|\{(\w+|\?)\})", re.ASCII)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*)`", re.DOTALL)
_PLAIN = re.compile(r"""[^ \t\n;&|<>()'"\\$`]+|[$\\]""")
_RESERVED = re.compile(r"(?:if|for|while|until|case|function|\[\[)(?=\s)")
_BRACE = re.compile(r"\{(?=\s)")
_NOT = re.compile(r"!(?=\s)")


class ShellError(Exception):
    """A line that cannot be run to its end."""


class Piece(NamedTuple):
    kind: Literal["text", "variable", "script"]
    value: "str | Script"
    quoted: bool


Word = list[Piece]


@dataclass
class Call:
    words: list[Word] = field(default_factory=list)
    redirects: list[tuple[int, str, Word]] = field(default_factory=list)
    group: "Script | None" = None
    subshell: bool = False


class Pipeline(NamedTuple):
    joiner: str  # the operator before it
    negated: bool
    calls: list[Call]


Script = list[Pipeline]


def parse(line: str, depth: int = 0) -> Script:
    return _Parser(line, depth).script("")


class _Parser:
    def __init__(self, line: str, depth: int) -> None:
        self.line, self.at, self.depth = line, 0, depth

    def peek(self) -> str:
        return self.line[self.at : self.at + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.line, self.at):
            self.at = found.end()
        return found

    def skip_lines(self) -> None:
        while self.take(_BLANK) and self.peek() == "\n":
            self.at += 1

    def unexpected(self) -> ShellError:
        return ShellError(f"syntax error: unexpected {repr(self.peek()) if self.peek() else 'EOF'}")

    def script(self, closer: str) -> Script:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ShellError("nested too deeply")
        script: Script = []
        joiner = ";"
        while True:
            self.skip_lines()
            if self.peek() == closer and joiner in (";", "&", "\n"):
                break
            if joiner != "|":
                script.append(Pipeline(joiner, bool(self.take(_NOT)), []))
            script[-1].calls.append(self.call())
            if operator := self.take(_OPERATOR):
                joiner = operator[0]
            elif self.peek() == closer:
                break
            else:
                raise self.unexpected()
        self.at += len(closer)
        self.depth -= 1
        return script

    def call(self) -> Call:
        call = Call()
        self.take(_BLANK)
        if reserved := self.take(_RESERVED):
            raise ShellError(f"the simulated shell has no '{reserved[0]}'")
        if self.peek() == "(":
            self.at += 1
            call.group, call.subshell = self.script(")"), True
        elif self.take(_BRACE):
            call.group = self.script("}")
        while self.take(_BLANK):
            if redirect := self.take(_REDIRECT):
                self.take(_BLANK)
                if not (target := self.word()):
                    raise self.unexpected()
                call.redirects.append((int(redirect[1] or redirect[2] != "<"), redirect[2], target))
            elif call.group is None and (word := self.word()):
                call.words.append(word)
            else:
                break
        if not (call.words or call.redirects or call.group):
            raise self.unexpected()
        return call

    def word(self) -> Word:
        word: Word = []
        while True:
            if self.peek() == "'":
                if (end := self.line.find("'", self.at + 1)) < 0:
                    raise ShellError("no closing quote")
                word.append(Piece("text", self.line[self.at + 1 : end], True))
                self.at = end + 1
            elif self.peek() == '"':
                word += self.double_quoted()
            elif self.peek() == "\\" and (escaped := self.line[self.at + 1 : self.at + 2]):
                word += [] if escaped == "\n" else [Piece("text", escaped, True)]
                self.at += 2
            elif piece := self.substitution(False):
                word.append(piece)
            elif plain := self.take(_PLAIN):
                word.append(Piece("text", plain[0], False))
            else:
                return word

    def double_quoted(self) -> Word:
        word = [Piece("text", "", True)]
        self.at += 1
        while (char := self.peek()) != '"':
            if not char:
                raise ShellError("no closing quote")
            if char == "\\" and (escaped := self.line[self.at + 1 : self.at + 2]) in ("$", "`", '"', "\\", "\n"):
                word.append(Piece("text", escaped.strip("\n"), True))
                self.at += 2
            elif piece := self.substitution(True):
                word.append(piece)
            else:
                word.append(Piece("text", char, True))
                self.at += 1
        self.at += 1
        return word

    def substitution(self, quoted: bool) -> Piece | None:
        if variable := self.take(_VARIABLE):
            return Piece("variable", variable[1] or variable[2], quoted)
        if self.line.startswith(("${", "$(("), self.at):
            raise ShellError("bad substitution")
        if self.line.startswith("$(", self.at):
            self.at += 2
            return Piece("script", self.script(")"), quoted)
        if self.peek() == "`":
            if not (inner := self.take(_BACKTICKS)):
                raise ShellError("no closing quote")
            return Piece("script", parse(re.sub(r"\\([$`\\])", r"\1", inner[1]), self.depth), quoted)
        return None
