"""GiGPO: GRPO's episode advantage, plus a step advantage among the group's steps that saw the same screen."""

from collections import defaultdict
from collections.abc import Sequence

from tapwise.algorithms import grpo
from tapwise.algorithms.credit import Rollout, discounted, group_advantages
from tapwise.core import Screenshot


def advantages(group: Sequence[Rollout], gamma: float, omega: float) -> list[list[float]]:
    totals, returns = grpo.advantages(group), [discounted(rollout.rewards, gamma) for rollout in group]
    visits: dict[Screenshot, list[tuple[int, int]]] = defaultdict(list)
    for i, rollout in enumerate(group):
        for t, step in enumerate(rollout.steps):
            visits[step.observation.screenshot].append((i, t))
    for places in visits.values():
        for (i, t), score in zip(places, group_advantages([returns[i][t] for i, t in places]), strict=True):
            totals[i][t] += omega * score
    return totals
