"""An episode as the one observation that a judge is shown, live and in training alike."""

import json
from collections.abc import Sequence
from xml.etree import ElementTree

from tapwise.core import Episode, Observation, Screenshot, Step
from tapwise.core.uitree import NOT_XML
from tapwise.dialects.trees import compress
from tapwise.evaluation.judge.sheet import draw_sheet

TREE_CHARACTERS, TEXT_CHARACTERS = 16_000, 6_000  # for all the outlines, and for all that the agent typed or answered
_EXTENT = 999
_CUT = " [cut]"


def observe(episode: Episode) -> Observation:
    """The agent's reasoning and raw replies are left out: they are claims, and RL would learn to plead in them."""
    return Observation(episode.goal, Screenshot(draw_sheet(episode.steps)), step_list(episode.steps))


def step_list(steps: Sequence[Step], tree_characters: int = TREE_CHARACTERS) -> str:
    """The XML that the judge's dialect reads."""
    texts = [json.dumps(_text(step), ensure_ascii=False)[1:-1] for step in steps]
    outlines = [_outline(step) for step in steps]
    for index in range(len(steps) - 2, -1, -1):  # the later copy stays, since the last screens decide the most
        if outlines[index] and outlines[index] == _outline(steps[index + 1]):
            outlines[index] = " the same as the next screen"
    root = ElementTree.Element("trace")
    fitted = _shared(texts, TEXT_CHARACTERS), _shared(outlines, tree_characters)
    for step, text, outline in zip(steps, *fitted, strict=True):
        ElementTree.SubElement(root, "step", action=_action(step, " ".join(text.splitlines()))).text = outline
    return NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode"))


def _text(step: Step) -> str:
    return (step.reply.action and step.reply.action.text) or ""


def _outline(step: Step) -> str:
    observation = step.observation
    outline = compress(observation.tree, observation.screenshot.size, (_EXTENT, _EXTENT)) if observation.tree else ""
    return outline.replace("    ", " ")


def _action(step: Step, text: str) -> str:
    if (action := step.reply.action) is None:
        return "nothing (the agent gave no valid action)"
    width, height = step.observation.screenshot.size
    path = " to ".join(f"({int(x * _EXTENT / width)},{int(y * _EXTENT / height)})" for x, y in action.points)
    argument = f'"{text}"' if action.text is not None else path or action.button or action.status or ""
    return f"{action.name} {argument}".strip()


def _shared(texts: Sequence[str], budget: int) -> list[str]:
    """Cut to `budget` characters in all. The last may take a quarter; short ones leave their share to long ones."""
    *earlier, last = map(len, texts)
    limits = {len(earlier): min(last, max(budget // 4, budget - sum(earlier)))}
    left = budget - limits[len(earlier)]
    for done, index in enumerate(sorted(range(len(earlier)), key=earlier.__getitem__)):
        limits[index] = min(earlier[index], left // (len(earlier) - done))
        left -= limits[index]
    return [_cut(text, limits[index]) for index, text in enumerate(texts)]


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return text[: limit - len(_CUT)] + _CUT if limit >= len(_CUT) else ""
