"""One key chooses the algorithm: its credit assignment, and the defaults of the settings that it is known by."""

from collections.abc import Sequence
from statistics import pstdev
from typing import Any, Literal

from pydantic import Field

from tapwise.algorithms import dapo, gigpo, grpo, ppo, uis1
from tapwise.algorithms.credit import ROUNDING, LossMean, Rollout, Trajectory
from tapwise.core.settings import Settings

Algorithm = Literal["adagrpo", "ui-s1", "ui-s1-released", "grpo", "dapo", "ppo", "gigpo"]

_UI_S1 = {"dynamic_sampling": True, "eta": 0.3, "loss_mean": "token"}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"dynamic_sampling": True, "loss_mean": "token", "clip_high": 0.28, "kl": 0.0, "minibatches": 4},
    "ppo": {"minibatches": 4},
    "ui-s1": _UI_S1,
    "ui-s1-released": _UI_S1 | {"dual_clip": 3.0, "minibatches": 4},
}


class AlgorithmSettings(Settings):
    algorithm: Algorithm = "grpo"
    gamma: float = Field(default=0.95, ge=0, le=1)  # the discount for each step
    omega: float = Field(default=1.0, ge=0)  # the step advantage's weight
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    overlong_share: float = Field(default=0.2, ge=0, le=1)  # of the reply limit, in which DAPO's penalty grows
    dynamic_sampling: bool = False
    eta: float = Field(default=0.0, ge=0)  # the spread that a group must pass
    max_refills: int = Field(default=10, ge=0, le=1000)
    loss_mean: LossMean = "trajectory"

    @property
    def released(self) -> bool:
        return self.algorithm == "ui-s1-released"

    def spread(self, group: Sequence[Rollout]) -> float:
        """How much a group's rollouts differ."""
        if self.algorithm.startswith("ui-s1"):
            return uis1.spread(group, self.gamma, self.omega, self.released)
        return pstdev([sum(rollout.rewards) for rollout in group])

    def has_signal(self, group: Sequence[Rollout]) -> bool:
        return self.spread(group) > self.eta + ROUNDING

    def credit(self, groups: Sequence[Sequence[Rollout]], reply_limit: int) -> list[Trajectory]:
        batch = [rollout for group in groups for rollout in group]
        returns: list[list[float]] = [[] for _ in batch]
        if self.algorithm == "ppo":
            advantages, returns = ppo.advantages_and_returns(batch, self.gamma, self.gae_lambda)
        else:
            advantages = [row for group in groups for row in self._advantages(group, reply_limit)]
        return [Trajectory.of(*row) for row in zip(batch, advantages, returns, strict=True) if row[0].steps]

    def _advantages(self, group: Sequence[Rollout], reply_limit: int) -> list[list[float]]:
        match self.algorithm:
            case "dapo":
                return dapo.advantages(group, reply_limit, self.overlong_share)
            case "gigpo":
                return gigpo.advantages(group, self.gamma, self.omega)
            case "ui-s1" | "ui-s1-released":
                return uis1.advantages(group, self.gamma, self.omega, self.released)
        return grpo.advantages(group)
