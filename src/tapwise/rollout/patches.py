"""UI-S1's patches: after a mismatch the history shows the recorded action, and the rollout goes on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal

from tapwise.core import Reply
from tapwise.core.seeds import derive_seed
from tapwise.core.types import Comparison, Labels, Turn
from tapwise.policies.base import Policy

Ask = Callable[[Turn], Awaitable[Reply | None]]
PatchKind = Literal["thought-free", "off-policy", "on-policy"]


@dataclass(frozen=True)
class Patches:
    budget: int = 0  # for an episode; -1: no limit
    kind: PatchKind = "thought-free"
    teacher: Policy | None = None  # writes the thought of an off-policy patch; None: the recorded thought
    always: bool = False  # replace matching replies too, so that the history is the expert's
    excuse_harmful: bool = False  # a step marked as harmful is no answer key: it is always patched, and for free

    def excuses(self, labels: Labels) -> bool:
        return self.excuse_harmful and labels.annotation == "HARMFUL"

    async def write(self, turn: Turn, comparison: Comparison, used: int, ask: Ask) -> Reply | None:
        """What later prompts show in place of the reply to `turn`, if anything."""
        recorded, free = comparison.recorded.reply, self.always or self.excuses(comparison.recorded.labels)
        used -= sum(self.excuses(past.labels) for past in turn.history)
        if not free and (comparison.verdict.exact_match or used == self.budget):
            return None
        hinted = replace(turn, seed=derive_seed(turn.seed, "patch"), hint=recorded.action, expert=lambda: recorded)
        author: Reply | None = None
        if self.kind == "on-policy":
            author = await ask(hinted)
        elif self.kind == "off-policy":
            author = (await self.teacher.act([hinted]))[0] if self.teacher else recorded
        return Reply(recorded.action, author.thought if author and not author.cut else "")
