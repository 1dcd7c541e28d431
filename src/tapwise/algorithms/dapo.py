"""DAPO's credit: GRPO's, after a penalty for overlong replies.

Its other three parts are settings that every algorithm has: the higher upper clip, dynamic sampling and the token mean.
"""

from collections.abc import Sequence
from dataclasses import replace

from tapwise.algorithms import grpo
from tapwise.algorithms.credit import Rollout


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """0 until a reply enters the last `share` of its token limit, then falling to -1 at the limit."""
    return max(-1.0, min(0.0, (limit - length) / (share * limit) - 1)) if share else 0.0


def advantages(group: Sequence[Rollout], limit: int, share: float) -> list[list[float]]:
    """A rollout pays once, for its longest reply, so that the penalty does not grow with the number of steps."""

    def penalised(rollout: Rollout) -> Rollout:
        if not rollout.rewards:
            return rollout
        longest = max(len(generation.tokens) for generation in rollout.generations)
        *earlier, last = rollout.rewards
        return replace(rollout, rewards=(*earlier, last + overlong_penalty(longest, limit, share)))

    return grpo.advantages([penalised(rollout) for rollout in group])
