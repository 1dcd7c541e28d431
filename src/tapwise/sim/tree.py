"""The uiautomator-style dump of a screen."""

import sys
from collections.abc import Sequence
from xml.sax.saxutils import quoteattr

from tapwise.core.uitree import NOT_XML
from tapwise.sim.cache import bounded
from tapwise.sim.layout import Element, Profile

_CLASSES = {
    "app": "TextView",
    "icon": "ImageButton",
    "title": "TextView",
    "row": "TextView",
    "field": "EditText",
    "dialog": "TextView",
    "button": "Button",
    "toast": "Toast",
}


def on_top(elements: Sequence[Element]) -> list[Element]:
    """The labelled elements of the front window: a dialog hides the page under it."""
    start = next((i for i, element in enumerate(elements) if element.kind == "scrim"), 0)
    return [element for element in elements[start:] if element.kind in _CLASSES]


@bounded(4 << 20, lambda node, e: sys.getsizeof(node) + sys.getsizeof(e.label + e.text))
def _node(e: Element) -> str:
    text, description = (e.text, e.label) if e.kind in ("icon", "field") else (e.label, "")
    flags = {
        "checkable": e.checked is not None,
        "checked": bool(e.checked),
        "clickable": e.clickable and e.kind != "dialog",
        "focused": e.focused,
    }
    return (
        f'<node class="android.widget.{_CLASSES[e.kind] if e.checked is None else "Switch"}" '
        f"text={quoteattr(NOT_XML.sub('?', text))} content-desc={quoteattr(description)} "
        + "".join(f'{name}="{str(value).lower()}" ' for name, value in flags.items())
        + 'bounds="[{},{}][{},{}]"/>'.format(*e.box)
    )


def dump(profile: Profile, elements: Sequence[Element], package: str) -> str:
    nodes = map(_node, on_top(elements))
    scrollable = str(any(element.kind == "scrollbar" for element in elements)).lower()
    return (
        f'<hierarchy rotation="0"><node class="android.widget.FrameLayout" package="{package}" '
        f'scrollable="{scrollable}" bounds="[0,0][{profile.width},{profile.height}]">'
        f"{''.join(nodes)}</node></hierarchy>"
    )
