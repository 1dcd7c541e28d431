"""Scripted solutions to some MiniWoB++ pages. Each reads only what the agent is shown: the goal and the tree."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from tapwise.core import Action, Reply


def _find(tree: Element, widget: str, text: str | None = None) -> list[Element]:
    nodes = tree.findall(f"node[@class='android.widget.{widget}'][@clickable='true']")
    return [node for node in nodes if text is None or node.get("text") == text]


def _click(nodes: list[Element], thought: str) -> Reply:
    """Click the centre of the first node, or give up if there is none."""
    if not nodes:
        return Reply(Action("terminate", status="failure"), "I cannot find the target.")
    x1, y1, x2, y2 = map(int, re.findall(r"\d+", nodes[0].attrib["bounds"]))
    return Reply(Action("click", ((x1 + x2) // 2, (y1 + y2) // 2)), thought)


def _submit(tree: Element, reason: str) -> Reply:
    return _click(_find(tree, "Button", "Submit"), f'{reason}, so I press "Submit".')


def _selection(goal: str) -> list[str]:
    return goal.removeprefix("Select ").removesuffix(" and click Submit.").split(", ")


def _click_button(goal: str, tree: Element) -> Reply:
    name = goal.split('"')[1]
    return _click(_find(tree, "Button", name), f'I need the button "{name}".')


def _click_link(goal: str, tree: Element) -> Reply:
    name = goal.split('"')[1]
    return _click(_find(tree, "TextView", name), f'I need the link "{name}".')


def _click_option(goal: str, tree: Element) -> Reply:
    name = _selection(goal)[0]
    options = _find(tree, "RadioButton", name)
    if any(option.get("checked") == "true" for option in options):
        return _submit(tree, "It is selected")
    return _click(options, f'I need the option "{name}".')


def _click_checkboxes(goal: str, tree: Element) -> Reply:
    names = _selection(goal)
    for box in _find(tree, "CheckBox"):
        name = box.get("text")
        if (name in names) != (box.get("checked") == "true"):
            return _click([box], f'I need to {"check" if name in names else "uncheck"} "{name}".')
    return _submit(tree, "The boxes are right")


def _enter_text(goal: str, tree: Element) -> Reply:
    text, fields = goal.split('"')[1], _find(tree, "EditText")
    if _find(tree, "EditText", text):
        return _submit(tree, "The text is in")
    if not fields or fields[0].get("focused") != "true":
        return _click(fields, "I need the text field.")
    if fields[0].get("text"):
        return Reply(Action("key", text="clear"), "I need to clear the wrong text.")
    return Reply(Action("type", text=text), f'I need to type "{text}".')


def _focus_text(goal: str, tree: Element) -> Reply:
    ordinal = goal.split()[3]
    return _click(_find(tree, "EditText")[int(ordinal[0]) - 1 :], f"I need the {ordinal} text field.")


EXPERTS: dict[str, Callable[[str, Element], Reply]] = {
    "click-button": _click_button,
    "click-link": _click_link,
    "click-option": _click_option,
    "enter-text": _enter_text,
    "click-checkboxes": _click_checkboxes,
    "focus-text-2": _focus_text,
}
