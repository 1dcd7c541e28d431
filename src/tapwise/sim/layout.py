"""Places widgets on a screen of any size."""

from dataclasses import dataclass
from typing import NamedTuple

from tapwise.core import ConfigError
from tapwise.sim.widgets import Dialog, Field, Handler, Launcher, Page

COMPACT = (128, 256)


@dataclass(frozen=True)
class Profile:
    """A screen's measures in pixels."""

    width: int
    height: int
    status: int  # the status bar's height
    top: int  # where the app bar ends
    row: int
    font: int
    columns: int  # of the launcher

    @classmethod
    def of(cls, width: int, height: int) -> "Profile":
        """Narrow screens get large text; at 128x256 each row fills one line of a model's 32-pixel tokens."""
        if not (type(width) is type(height) is int and 128 <= width <= 1440 and 1.6 * width <= height <= 2.5 * width):
            raise ConfigError(f"the screen must be 128 to 1440 wide and 1.6 to 2.5 times as tall, not {width}x{height}")
        unit, measures, columns = (
            (width / 128, (10, 32, 32, 14), 2) if width < 320 else (width / 411, (32, 96, 76, 20), 4)
        )
        status, top, row, font = (round(measure * unit) for measure in measures)
        return cls(width, height, status, top, row, font, columns)

    @property
    def rows(self) -> int:
        """How many list rows are in view."""
        return (self.height - self.top) // self.row


class Element(NamedTuple):
    """A placed widget: all that is needed to draw it."""

    kind: str
    label: str
    box: tuple[int, int, int, int]
    icon: str = ""
    color: str = ""
    checked: bool | None = None
    text: str = ""  # a field's content
    focused: bool = False
    clickable: bool = False  # stays last, for `_placed`

    @property
    def centre(self) -> tuple[int, int]:
        return (self.box[0] + self.box[2]) // 2, (self.box[1] + self.box[3]) // 2

    def holds(self, x: float, y: float) -> bool:
        return self.box[0] <= x < self.box[2] and self.box[1] <= y < self.box[3]


Placed = list[tuple[Element, Handler | None]]


def _placed(element: Element, handler: Handler | None) -> tuple[Element, Handler | None]:
    return (element if handler is None else Element(*element[:-1], True)), handler


def place_launcher(p: Profile, launcher: Launcher) -> Placed:
    placed: Placed = [(Element("wallpaper", "", (0, 0, p.width, p.height)), None)]
    width = p.width // p.columns
    for i, app in enumerate(launcher.apps):
        x, y = i % p.columns * width, p.top + i // p.columns * width
        placed.append(_placed(Element("app", app.label, (x, y, x + width, y + width), app.icon, app.color), app.on_tap))
    return placed


def place_page(
    p: Profile, page: Page, color: str, scroll: int, draft: str, focused: bool, back: Handler, focus: Handler
) -> Placed:
    side = round(p.font * (1.6 if p.columns == 2 else 2.6))
    placed = [
        _placed(Element("bar", "", (0, 0, p.width, p.top), color=color), None),
        _placed(Element("icon", "Back", (0, p.status, side, p.top), "back"), back),
        _placed(Element("title", page.title, (side, p.status, p.width - side, p.top)), None),
    ]
    if page.action:
        box = (p.width - side, p.status, p.width, p.top)
        placed.append(_placed(Element("icon", page.action.label, box, page.action.icon), page.action.on_tap))
    for i, row in enumerate(page.rows[scroll : scroll + p.rows]):
        box = (0, p.top + i * p.row, p.width, p.top + (i + 1) * p.row)
        if isinstance(row, Field):
            placed.append(_placed(Element("field", row.hint, box, color=color, text=draft, focused=focused), focus))
        else:
            placed.append(_placed(Element("row", row.label, box, row.icon, color, row.checked), row.on_tap))
    if len(page.rows) > p.rows:
        start, end = (p.top + (p.height - p.top) * i // len(page.rows) for i in (scroll, scroll + p.rows))
        placed.append((Element("scrollbar", "", (p.width - max(2, p.font // 5), start, p.width, end)), None))
    return placed


def place_dialog(p: Profile, dialog: Dialog, color: str, dismiss: Handler) -> Placed:
    top, margin, middle = p.top + (p.rows // 2 - 1) * p.row, p.width // 16, p.width // 2
    line, bottom = top + p.row, top + 2 * p.row
    left, right = dialog.buttons
    return [
        _placed(Element("scrim", "", (0, 0, p.width, p.height)), dismiss),
        _placed(Element("dialog", dialog.title, (margin, top, p.width - margin, bottom)), lambda: None),
        _placed(Element("button", left.label, (margin, line, middle, bottom), color=color), left.on_tap),
        _placed(Element("button", right.label, (middle, line, p.width - margin, bottom), color=color), right.on_tap),
    ]


def place_system(p: Profile, clock: str, toast: str) -> Placed:
    placed: Placed = [(Element("status", clock, (0, 0, p.width, p.status)), None)]
    if toast:
        bottom = p.top + p.rows * p.row
        placed.append((Element("toast", toast, (p.width // 8, bottom - p.row, p.width * 7 // 8, bottom)), None))
    return placed
