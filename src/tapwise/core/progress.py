"""Progress bars, on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

console = Console(stderr=True, markup=False, highlight=False)


class Bar:
    def __init__(self, progress: Progress, label: str, total: int) -> None:
        self._progress, self._task = progress, progress.add_task(label, total=total, note="")

    def advance(self) -> None:
        self._progress.advance(self._task)

    def show(self, done: int, total: int, note: str) -> None:
        self._progress.update(self._task, completed=done, total=total, note=note)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Bar]:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        TextColumn("{task.fields[note]}"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    ) as progress:
        yield Bar(progress, label, total)
