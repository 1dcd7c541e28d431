"""Writes episodes in UI-S1's trajectory format, plus our own fields."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tapwise.core import Episode, Screenshot, Step
from tapwise.core.files import atomic

FORMAT_VERSION = 1


def store_screenshot(folder: Path, screenshot: Screenshot) -> str:
    """Save it under the folder unless it is there already, and return its relative path."""
    name = f"screenshots/{screenshot.digest}.png"
    if not (path := folder / name).exists():
        path.parent.mkdir(exist_ok=True)
        with atomic(path, durable=False) as partial:
            screenshot.image().save(partial, "PNG", compress_level=3)
    return name


def append_episodes(path: Path, episodes: Iterable[Episode], **fields: Any) -> None:
    """Screenshots go beside the file, each stored once. `fields` are added to every line."""
    with path.open("a", encoding="utf-8", newline="\n") as file:
        for episode in episodes:
            row = {
                "format_version": FORMAT_VERSION,
                "goal": episode.goal,
                "is_successful": episode.success,
                "reward": episode.reward,
                "stop_reason": episode.stop,
                **_present(error=episode.error, env=episode.env),
                **(vars(episode.task) if episode.task else {}),
                **fields,
                "steps": [_step(path.parent, step) for step in episode.steps],
            }
            file.write(json.dumps(row) + "\n")


def _step(folder: Path, step: Step) -> dict[str, Any]:
    reply, observation = step.reply, step.observation
    return {
        "screenshot": store_screenshot(folder, observation.screenshot),
        "action_content": reply.action.to_json() if reply.action else None,
        **_present(
            thought=reply.thought, reply=reply.text, error=reply.error, app=observation.app, ui_tree=observation.tree
        ),
        **({"weight_version": reply.generation.version} if reply.generation else {}),
    }


def _present(**fields: str | None) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
