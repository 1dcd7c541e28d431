"""The uiautomator-style dump of a screen."""

from collections.abc import Sequence
from xml.sax.saxutils import quoteattr

from tapwise.core.uitree import NOT_XML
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


def dump(profile: Profile, elements: Sequence[Element], package: str) -> str:
    nodes = []
    for e in on_top(elements):
        text, description = (e.text, e.label) if e.kind in ("icon", "field") else (e.label, "")
        flags = {
            "checkable": e.checked is not None,
            "checked": bool(e.checked),
            "clickable": e.clickable and e.kind != "dialog",
            "focused": e.focused,
        }
        nodes.append(
            f'<node class="android.widget.{_CLASSES[e.kind] if e.checked is None else "Switch"}" '
            f"text={quoteattr(NOT_XML.sub('?', text))} content-desc={quoteattr(description)} "
            + "".join(f'{name}="{str(value).lower()}" ' for name, value in flags.items())
            + 'bounds="[{},{}][{},{}]"/>'.format(*e.box)
        )
    scrollable = str(any(element.kind == "scrollbar" for element in elements)).lower()
    return (
        f'<hierarchy rotation="0"><node class="android.widget.FrameLayout" package="{package}" '
        f'scrollable="{scrollable}" bounds="[0,0][{profile.width},{profile.height}]">'
        f"{''.join(nodes)}</node></hierarchy>"
    )
