"""From a group's episodes to weighted samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from statistics import fmean, pstdev
from typing import Literal

from tapwise.core import Episode, Step
from tapwise.core.privacy import typed_password
from tapwise.core.types import Generation, Sample

ROUNDING = 1e-9
Spa = Literal["paper", "power", "off"]
LossMean = Literal["trajectory", "step", "token"]


@dataclass(frozen=True)
class Rollout:
    """An episode's steps, with a reward for each. Online, only the last has one."""

    steps: tuple[Step, ...]
    rewards: tuple[float, ...]
    group: int = 0
    values: tuple[float, ...] = ()  # the critic's, for PPO

    @property
    def generations(self) -> tuple[Generation, ...]:
        return tuple(step.reply.generation for step in self.steps if step.reply.generation)


@dataclass(frozen=True)
class Trajectory:
    steps: tuple[Generation, ...]
    advantage: float  # the mean, where the steps have their own
    group: int = 0
    by_step: Sequence[float] = ()
    returns: Sequence[float] = ()  # the critic's targets
    private: bool = False  # its prompts and tokens hold a password

    @classmethod
    def of(cls, rollout: Rollout, advantages: Sequence[float], returns: Sequence[float]) -> "Trajectory":
        private = typed_password(rollout.steps)
        if len(set(advantages)) == 1:
            return cls(rollout.generations, advantages[0], rollout.group, (), returns, private)
        return cls(rollout.generations, fmean(advantages), rollout.group, advantages, returns, private)


def discounted(rewards: Sequence[float], gamma: float) -> list[float]:
    """The return from each step on."""
    return list(accumulate(reversed(rewards), lambda later, reward: reward + gamma * later))[::-1]


def shaped_rewards(episodes: Sequence[Episode], spa: Spa, alpha: float) -> list[float]:
    """Shortest-path reward adjustment: a success earns less the longer it is than the group's shortest."""
    shortest = min((len(episode.steps) for episode in episodes if episode.success), default=0)

    def shaped(episode: Episode) -> float:
        if spa == "off" or not episode.success or len(episode.steps) == shortest:
            return float(episode.success)
        ratio = shortest / len(episode.steps)
        return 1 - alpha * (1 - ratio) if spa == "paper" else ratio**alpha

    return [shaped(episode) for episode in episodes]


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Standardised with the population deviation. Rewards that differ by rounding alone give zeros."""
    if max(rewards, default=0) - min(rewards, default=0) < ROUNDING:
        return [0.0] * len(rewards)
    mean, deviation = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / deviation for reward in rewards]


def prune_negatives(batch: Sequence[Trajectory], per_positive: float, rng: Random) -> list[Trajectory]:
    """Drop negative trajectories at random until at most `per_positive` remain for each positive one."""
    negatives = [i for i, trajectory in enumerate(batch) if trajectory.advantage < 0]
    allowed = int(per_positive * sum(trajectory.advantage > 0 for trajectory in batch))
    dropped = set(rng.sample(negatives, max(0, len(negatives) - allowed)))
    return [trajectory for i, trajectory in enumerate(batch) if i not in dropped]


def to_samples(batch: Sequence[Trajectory], mean: LossMean = "trajectory") -> list[Sample]:
    """A sample for each step. The loss weighs each trajectory the same, or each step, or each token."""
    steps, tokens = sum(len(t.steps) for t in batch), sum(len(s.tokens) for t in batch for s in t.steps)

    def weight(trajectory: Trajectory, step: Generation) -> float:
        if mean == "trajectory":
            return 1 / (len(batch) * len(trajectory.steps))
        return 1 / steps if mean == "step" else len(step.tokens) / tokens

    return [
        Sample(
            s.prompt,
            s.tokens,
            weight(t, s),
            t.by_step[i] if t.by_step else t.advantage,
            s.logprobs,
            s.version,
            t.group,
            t.returns[i] if t.returns else None,
        )
        for t in batch
        for i, s in enumerate(t.steps)
    ]


def split_by_group(batch: Sequence[Trajectory], count: int) -> list[list[Trajectory]]:
    """Up to `count` minibatches. A group stays whole, since its rollouts share their screens."""
    places = {group: i % count for i, group in enumerate(dict.fromkeys(t.group for t in batch))}
    return [[t for t in batch if places[t.group] == i] for i in range(min(count, len(places)))]
