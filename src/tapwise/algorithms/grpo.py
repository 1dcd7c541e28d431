"""GRPO: every step of a rollout gets its total reward, standardised within the group."""

from collections.abc import Sequence

from tapwise.algorithms.credit import Rollout, group_advantages


def advantages(group: Sequence[Rollout]) -> list[list[float]]:
    scores = group_advantages([sum(rollout.rewards) for rollout in group])
    return [[score] * len(rollout.rewards) for score, rollout in zip(scores, group, strict=True)]
