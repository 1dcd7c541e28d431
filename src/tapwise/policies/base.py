"""What a policy must do."""

from collections.abc import Sequence
from typing import Any, Protocol

from tapwise.core import Reply
from tapwise.core.types import Turn
from tapwise.envs.base import TreeNeed


class Policy(Protocol):
    batched: bool  # whether to wait for every running episode's turn and get them in one call
    tree_need: TreeNeed

    async def act(self, turns: Sequence[Turn]) -> Sequence[Reply | None]:
        """A reply for each turn, or None where the prompt is too long for the model."""

    def describe(self) -> dict[str, Any]:
        """Every setting that can move a score."""
