"""Policies that need no model."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from tapwise.core import Action, ConfigError, Reply
from tapwise.core.types import Turn
from tapwise.envs.base import TreeNeed


def _expert(turn: Turn) -> Reply:
    if turn.expert is None:
        raise ConfigError("this environment has no expert() method")
    return turn.expert()


def _noop(turn: Turn) -> Reply:
    return Reply(Action("terminate", status="success"))


def _random(turn: Turn) -> Reply:
    rng = Random(turn.seed)
    width, height = turn.observation.screenshot.size
    one, other = ((rng.randrange(width), rng.randrange(height)) for _ in range(2))
    actions = [
        Action("click", one),
        Action("swipe", one, other),
        Action("type", text=rng.choice(turn.observation.goal.split())),
        Action("system_button", button="Back"),
        Action("terminate"),
    ]
    return Reply(rng.choices(actions, [6, 1, 1, 1, 1])[0])


SCRIPTS: dict[str, Callable[[Turn], Reply]] = {"expert": _expert, "noop": _noop, "random": _random}


class ScriptedPolicy:
    batched = False

    def __init__(self, name: str) -> None:
        self._name = name
        self.tree_need: TreeNeed = "optional" if name == "expert" else "none"

    async def act(self, turns: Sequence[Turn]) -> list[Reply]:
        return [SCRIPTS[self._name](turn) for turn in turns]

    def describe(self) -> dict[str, Any]:
        return {"name": self._name}
