"""One key chooses the algorithm: its credit assignment, and the defaults of the settings that it is known by."""

from collections.abc import Sequence
from statistics import pstdev
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tapwise.algorithms import dapo, gigpo, grpo, offline, own, ppo, uis1
from tapwise.algorithms.credit import ROUNDING, LossMean, Rollout, Trajectory
from tapwise.core.settings import Settings

Algorithm = Literal["adagrpo", "ui-s1", "ui-s1-released", "offline", "grpo", "dapo", "ppo", "gigpo"]

_UI_S1 = {"dynamic_sampling": True, "eta": 0.3, "loss_mean": "token"}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"dynamic_sampling": True, "loss_mean": "token", "clip_high": 0.28, "kl": 0.0, "minibatches": 4},
    # A step's own advantage or value must not be weighted by its trajectory's length, which depends on the outcome.
    "gigpo": {"loss_mean": "step"},
    "ppo": {"loss_mean": "step", "minibatches": 4},
    "offline": {"loss_mean": "token"},
    "ui-s1": _UI_S1,
    "ui-s1-released": _UI_S1 | {"minibatches": 4},
}


class AlgorithmSettings(Settings):
    algorithm: Algorithm = "grpo"
    """Chooses the credit assignment, and the defaults of the keys that it is known by."""
    gamma: float = Field(default=0.95, ge=0, le=1)
    """The discount for each step, in UI-S1, GiGPO and PPO."""
    omega: float = Field(default=1.0, ge=0)
    """The step advantage's weight, in UI-S1 and GiGPO."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """PPO: the lambda of GAE."""
    overlong_share: float = Field(default=0.2, ge=0, le=1)
    """DAPO: the last share of `model.max_reply_tokens`, over which the penalty grows."""
    dynamic_sampling: bool = False
    """Drop groups that have no signal, and play others in their place."""
    eta: float = Field(default=0.0, ge=0)
    """The spread that a group must pass to have a signal."""
    max_refills: int = Field(default=10, ge=0, le=1000)
    """How often an update may play further groups."""
    loss_mean: LossMean = "trajectory"
    """What weighs the same in the loss: each trajectory, each step or each token."""
    reward: str | None = None
    """Your own `module:function` of an episode, which replaces the stage's reward."""
    advantages: str | None = None
    """Your own `module:function` of a group of rollouts, which replaces the algorithm's advantages."""

    @model_validator(mode="after")
    def _one_source_of_advantages(self) -> Self:
        if self.advantages and self.algorithm == "ppo":
            raise ValueError("ppo's advantages come from its critic; with advantages, choose another algorithm")
        return self

    @property
    def released(self) -> bool:
        return self.algorithm == "ui-s1-released"

    def spread(self, group: Sequence[Rollout]) -> float:
        """How much a group's rollouts differ."""
        if self.algorithm.startswith("ui-s1"):
            return uis1.spread(group, self.gamma, self.omega, self.released)
        if self.algorithm == "offline":
            return offline.spread(group)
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
        if self.advantages:
            return own.advantages(self.advantages, group)
        match self.algorithm:
            case "dapo":
                return dapo.advantages(group, reply_limit, self.overlong_share)
            case "gigpo":
                return gigpo.advantages(group, self.gamma, self.omega)
            case "offline":
                return offline.advantages(group)
            case "ui-s1" | "ui-s1-released":
                return uis1.advantages(group, self.gamma, self.omega, self.released)
        return grpo.advantages(group)
