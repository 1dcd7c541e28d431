"""Finds every problem of an episode file in one pass."""

import filecmp
import json
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError
from tapwise.data.checks import Checker, Line
from tapwise.data.grids import Coordinates
from tapwise.data.images import Images, relocated
from tapwise.data.lines import create, episode_file, whole_or_nothing, write_line
from tapwise.data.problems import ERRORS, WARNINGS, Problem
from tapwise.data.swipes import Swipes

_BATCH = 1000  # problems of one kind that are held in memory


class Report:
    """Counts, and the problems by kind. Those wait in a temporary file, so any number of them fits in memory."""

    def __init__(self) -> None:
        self.episodes = self.steps = 0
        self.swipes: Swipes = "finger"  # the setting that was followed
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, list[Problem]] = defaultdict(list)
        self._batches: dict[str, list[int]] = defaultdict(list)  # where the earlier ones are in the spool
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    @property
    def errors(self) -> int:
        return sum(self._counts[kind] for kind in ERRORS)

    @property
    def warnings(self) -> int:
        return sum(self._counts[kind] for kind in WARNINGS)

    @property
    def kinds(self) -> dict[str, int]:
        """How many problems of each kind there are, errors first."""
        return {kind: self._counts[kind] for kind in ERRORS | WARNINGS if self._counts[kind]}

    def problems(self, kind: str) -> Iterator[Problem]:
        """In the file's order."""
        for position in self._batches[kind]:
            self._spool.seek(position)
            yield from map(Problem._make, json.loads(self._spool.readline()))
        yield from self._latest[kind]

    def _add(self, problem: Problem) -> None:
        self._counts[problem.kind] += 1
        (latest := self._latest[problem.kind]).append(problem)
        if len(latest) == _BATCH:
            self._batches[problem.kind].append(self._spool.tell())
            self._spool.write(json.dumps(latest).encode() + b"\n")
            latest.clear()


class _RejectedError(Exception):
    """Abandons the normalized copy."""


def validate(
    path: Path,
    image_root: Path | None = None,
    check_images: bool = True,
    swipes: Swipes = "auto",
    require_check_options: bool = False,
    write_normalized: Path | None = None,
    coordinates: Coordinates = "auto",
) -> Report:
    """Check a JSONL file or an output folder. Raises DataError only if it cannot be read as lines of text.

    If there are no errors, `write_normalized` gets a copy in which every action has `check_options`. A file that
    holds anything else is never replaced.
    """
    path, report = episode_file(path), Report()
    if write_normalized and write_normalized.exists() and not write_normalized.is_file():
        raise ConfigError(f"{write_normalized} is not a plain file; name one for the normalized copy")
    checker = Checker(Images(path.parent, image_root, whole=True) if check_images else None, swipes, coordinates)
    lines = _reported(path, checker, require_check_options, report)
    if write_normalized is None:
        for _ in lines:
            pass
        return report
    with suppress(_RejectedError), whole_or_nothing(write_normalized, path) as partial:
        with create(partial) as copy:
            for line in lines:
                if line.physical:
                    partial.chmod(0o600)
                if not report.errors:
                    write_line(copy, _normalized(line, path.parent, write_normalized.parent))
        if report.errors:
            raise _RejectedError
        held = write_normalized.exists() and write_normalized.stat().st_size
        if held and not filecmp.cmp(partial, write_normalized, shallow=False):
            raise ConfigError(f"{write_normalized} exists, and is not this copy; remove it or choose another name")
    return report


def _reported(path: Path, checker: Checker, require_check_options: bool, report: Report) -> Iterator[Line]:
    first_with_id: dict[int | str, int] = {}
    for line in checker.scan(path):
        _advise(line, require_check_options)
        known = line.row.get("episode_id")
        if isinstance(known, int | str) and (first := first_with_id.setdefault(known, line.number)) != line.number:
            line.note("repeated-id", f"line {first} has the id {known!r:.60} too")
        report.episodes += 1
        report.steps += len(line.steps)
        for problem in line.problems:
            report._add(problem)
        yield line
    report.swipes = checker.swipes.setting
    if not report.episodes:
        report._add(Problem("empty", None, None, "the file holds no episodes"))
    if doubt := checker.grid.doubt():
        report._add(Problem("coordinate-setting", None, None, doubt))
    if advice := checker.swipes.advice():
        report._add(Problem("swipe-setting", None, None, advice))


def _advise(line: Line, require_check_options: bool) -> None:
    """What a reader need not know, but someone who is about to train does."""
    ended = False
    for step in line.steps:
        if step.row.get("check_options") is None and step.row.get("action_content") is not None:
            kind = "check-options-required" if require_check_options else "no-check-options"
            line.note(kind, "'check_options' is missing", step.number)
        if ended:
            line.note("early-terminate", "the episode has ended before this step", step.number)
        ended = ended or (step.action is not None and step.action.name == "terminate")
    if line.success and not ended and line.steps and (last := line.steps[-1].action):
        line.note("no-terminate", f"ends with {last.name}")


def _normalized(line: Line, folder: Path, target: Path) -> dict[str, Any]:
    for step in line.steps:
        step.row["screenshot"] = relocated(step.row["screenshot"], folder, target)
        if step.action and step.row.get("check_options") is None:
            step.row["check_options"] = step.row["action_content"]
    return line.row
