"""The device: app data, a stack of views, and what each action does to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any
from weakref import WeakValueDictionary

from tapwise.core import Action, Screenshot
from tapwise.sim import layout
from tapwise.sim.compose import screenshot_of
from tapwise.sim.layout import Element, Profile
from tapwise.sim.tree import dump
from tapwise.sim.widgets import Button, Dialog, Handler, Launcher, Page

Builder = Callable[..., Page | Dialog]  # called with the phone and the arguments given to `Phone.push`

_KEYS = {"back": "Back", "home": "Home", "enter": "Enter"}
_screenshots: WeakValueDictionary[Any, Screenshot] = WeakValueDictionary()  # phones showing one screen share it


@dataclass(frozen=True)
class App:
    name: str
    icon: str
    color: str
    content: Callable[[Random], dict[str, Any]]
    page: Builder


@dataclass
class View:
    """An open page or dialog."""

    build: Builder
    args: tuple[Any, ...]
    opened_by: str  # the label that was tapped to get here
    scroll: int = 0
    draft: str = ""
    focused: bool = False


class Phone:
    def __init__(self, apps: Sequence[App], profile: Profile, rng: Random) -> None:
        self.profile = profile
        self.data = {app.name: app.content(rng) for app in apps}
        self.apps = rng.sample(apps, len(apps))
        self.clock = f"{rng.randint(1, 12)}:{rng.randrange(60):02}"
        self.app: App | None = None
        self.views: list[View] = []
        self.toast = ""
        self._tapped = ""
        self._refresh()

    # For apps.

    def push(self, build: Builder, *args: Any) -> None:
        self.views.append(View(build, args, self._tapped))

    def finish(self, toast: str) -> None:
        """Return to the app's first page with a message."""
        del self.views[1:]
        self.toast = toast

    def confirm(self, question: str, on_ok: Handler) -> None:
        self.push(lambda phone: Dialog(question, (Button("Cancel", phone.back), Button("OK", on_ok))))

    def back(self) -> None:
        if self.views:
            if isinstance(page := self.page(), Page) and page.on_leave:
                page.on_leave()
            self.views.pop()
        if not self.views:
            self.app = None

    # For agents.

    def screenshot(self) -> Screenshot:
        key = (self.profile, self.elements)
        if (shot := _screenshots.get(key)) is None:
            shot = _screenshots[key] = screenshot_of(*key)
        return shot

    def tree(self) -> str:
        return dump(self.profile, self.elements, f"sim.{self.app.name.lower() if self.app else 'launcher'}")

    def page(self, depth: int = -1) -> Page | Dialog:
        view = self.views[depth]
        return view.build(self, *view.args)

    def act(self, action: Action) -> None:
        """A long press is a tap, and typing replaces the focused field's text. `wait` and `answer` change nothing."""
        self.toast = ""
        text = (action.text or "").strip().lower()
        if action.name in ("click", "long_press"):
            self._tap(*action.points[0])
        elif action.name == "swipe":
            self._scroll(action.points[0][1] - action.points[1][1])
        elif action.name == "type" and self.views and self.views[-1].focused:
            self.views[-1].draft = action.text or ""
        elif action.name == "open" and (app := next((a for a in self.apps if a.name.lower() == text), None)):
            self._launch(app)
        elif action.name in ("system_button", "key"):
            self._press(action.button or _KEYS.get(text.removeprefix("keycode_")))
        self._refresh()

    def _tap(self, x: float, y: float) -> None:
        for element, handler in reversed(self._placed):
            if handler and element.holds(x, y):
                self._tapped = element.label
                handler()
                return

    def _scroll(self, distance: float) -> None:
        """Lists come to rest on whole rows."""
        if self.views and isinstance(page := self.page(), Page):
            view = self.views[-1]
            view.scroll = min(max(0, view.scroll + round(distance / self.profile.row)), self._last_scroll(page))

    def _last_scroll(self, page: Page) -> int:
        return max(0, len(page.rows) - self.profile.rows)

    def _press(self, button: str | None) -> None:
        if button == "Back":
            self.back()
        elif button == "Home":
            self._go_home()
        elif button == "Enter" and self.views and self.views[-1].focused:
            page = self.page()
            if isinstance(page, Page) and page.action:
                page.action.on_tap()

    def _go_home(self) -> None:
        while self.views:
            self.back()

    def _launch(self, app: App) -> None:
        self._go_home()
        self.app, self._tapped = app, app.name
        self.push(app.page)

    def _focus(self) -> None:
        self.views[-1].focused = True

    def _refresh(self) -> None:
        self._placed = self._place()
        self.elements: tuple[Element, ...] = tuple([element for element, _ in self._placed])

    def _place(self) -> layout.Placed:
        if self.app is None:
            icons = [Button(app.name, partial(self._launch, app), app.icon, app.color) for app in self.apps]
            placed = layout.place_launcher(self.profile, Launcher(icons))
        else:
            placed = self._place_view(-1, self.app.color)
        return placed + layout.place_system(self.profile, self.clock, self.toast)

    def _place_view(self, depth: int, color: str) -> layout.Placed:
        view, page = self.views[depth], self.page(depth)
        if isinstance(page, Dialog):
            return self._place_view(depth - 1, color) + layout.place_dialog(self.profile, page, color, self.back)
        view.scroll = min(view.scroll, self._last_scroll(page))
        return layout.place_page(
            self.profile, page, color, view.scroll, view.draft, view.focused, self.back, self._focus
        )
