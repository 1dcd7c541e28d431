"""AdaPR: difficulty-adaptive positive replay."""

import math
from collections.abc import Sequence

from tapwise.algorithms.credit import Trajectory


class PositiveReplay:
    """`items` is all of its state, best first. Each keeps the advantage and log-probabilities it was sampled with."""

    def __init__(self, capacity: int, kappa: float, gamma: float) -> None:
        self._capacity, self._kappa, self._gamma = capacity, kappa, gamma
        self.items: list[Trajectory] = []

    def exchange(self, fresh: Sequence[Trajectory]) -> list[Trajectory]:
        """Hand out up to gamma stored trajectories for each fresh one, then store the best kappa of the fresh ones.

        A private one is never stored, since checkpoints hold the buffer.
        """
        count = int(self._gamma * len(fresh))
        replayed, kept = self.items[:count], self.items[count:]
        best = _best_first([t for t in fresh if t.advantage > 0 and not t.private])[
            : math.ceil(self._kappa * len(fresh))
        ]
        self.items = _best_first(best + kept)[: self._capacity]
        return replayed


def _best_first(trajectories: list[Trajectory]) -> list[Trajectory]:
    return sorted(trajectories, key=lambda trajectory: -trajectory.advantage)
