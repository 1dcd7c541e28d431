"""What an app's page is made of. Layout, hit testing, pixels and the UI tree all derive from these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Handler = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """A list row. It shows a switch if `checked` is set."""

    label: str
    on_tap: Handler | None = None
    icon: str = ""
    checked: bool | None = None


@dataclass(frozen=True)
class Field:
    """A page's one text field. The phone holds its text and focus."""

    hint: str


@dataclass(frozen=True)
class Button:
    label: str
    on_tap: Handler
    icon: str = ""
    color: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    rows: Sequence[Row | Field]
    action: Button | None = None  # at the end of the app bar
    on_leave: Handler | None = None


@dataclass(frozen=True)
class Dialog:
    """Shown over the page that opened it."""

    title: str
    buttons: tuple[Button, Button]


@dataclass(frozen=True)
class Launcher:
    apps: Sequence[Button]
