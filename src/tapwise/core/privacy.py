"""Keeps what was recorded on someone's phone from other people."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tapwise.core.types import Episode, Step

MASK = "********"
PHYSICAL = "physical"  # the key of an episode's details that marks it as recorded on a physical phone
_SHORT = 4  # a shorter password is masked only where it stands alone, or it would be found in every other word


def make_private(folder: Path) -> None:
    """Only its owner can then reach anything inside it."""
    folder.chmod(0o700)


def takes_password(tree: str) -> bool:
    """Whether typed text would go into a password field. With no field in focus, any on the screen counts."""
    try:
        nodes = list(ElementTree.fromstring(tree).iter("node"))
    except ElementTree.ParseError:
        return True
    fields = [node for node in nodes if node.get("password") == "true" or node.get("class", "").endswith("EditText")]
    focused = [field for field in fields if field.get("focused") == "true"]
    return any(field.get("password") == "true" for field in focused or fields)


def typed_password(steps: Iterable[Step]) -> bool:
    """Of steps that have been masked."""
    return any(step.reply.action and MASK in (step.reply.action.text or "") for step in steps)


class Masker:
    """Replaces passwords wherever they are quoted, as they stand or escaped for JSON or Python."""

    def __init__(self, passwords: Collection[str]) -> None:
        words = set(filter(None, map(str.strip, passwords)))
        forms = words | {
            quoted[1:-1] for w in words for quoted in (json.dumps(w), json.dumps(w, ensure_ascii=False), repr(w))
        }
        patterns = [
            re.escape(form) if len(form) >= _SHORT else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(forms, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def __call__(self, value: Any) -> Any:
        """Text, or JSON with text in it."""
        if isinstance(value, dict):
            return {key: self(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self(inner) for inner in value]
        return self._pattern.sub(MASK, value) if self._pattern and isinstance(value, str) else value

    def episode(self, episode: Episode) -> Episode:
        """A reply's `generation`, which training learns from, is left as it was sampled."""
        if not self._pattern:
            return episode
        texts = self({"goal": episode.goal, "error": episode.error, "details": dict(episode.details)})
        return replace(episode, steps=tuple(map(self._step, episode.steps)), **texts)

    def _step(self, step: Step) -> Step:
        seen, reply = step.observation, step.reply
        action = reply.action and replace(reply.action, text=self(reply.action.text))
        reply = replace(
            reply, action=action, thought=self(reply.thought), text=self(reply.text), error=self(reply.error)
        )
        seen = replace(seen, goal=self(seen.goal), tree=seen.tree and self._tree(seen.tree))
        return replace(step, observation=seen, reply=reply)

    def _tree(self, tree: str) -> str | None:
        """Only its texts, since a PIN may equal one of its bounds."""
        try:
            root = ElementTree.fromstring(tree)
        except ElementTree.ParseError:
            return None
        for node in root.iter():
            node.attrib |= self(
                {key: node.attrib[key] for key in ("text", "content-desc", "hint") if key in node.attrib}
            )
        return ElementTree.tostring(root, encoding="unicode")
