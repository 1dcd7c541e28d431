"""From a group's episodes to weighted samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean, pstdev
from typing import Literal

from tapwise.core import Episode
from tapwise.core.types import Generation, Sample

Spa = Literal["paper", "power", "off"]


@dataclass(frozen=True)
class Trajectory:
    steps: tuple[Generation, ...]
    advantage: float
    group: int = 0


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
    """Standardised with the population deviation. Equal rewards give zeros."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / deviation for reward in rewards]


def prune_negatives(batch: Sequence[Trajectory], per_positive: float, rng: Random) -> list[Trajectory]:
    """Drop negative trajectories at random until at most `per_positive` remain for each positive one."""
    negatives = [i for i, trajectory in enumerate(batch) if trajectory.advantage < 0]
    allowed = int(per_positive * sum(trajectory.advantage > 0 for trajectory in batch))
    dropped = set(rng.sample(negatives, max(0, len(negatives) - allowed)))
    return [trajectory for i, trajectory in enumerate(batch) if i not in dropped]


def to_samples(batch: Sequence[Trajectory]) -> list[Sample]:
    """A sample for each step, weighted so that the loss averages over steps and then over trajectories."""
    return [
        Sample(s.prompt, s.tokens, 1 / (len(batch) * len(t.steps)), t.advantage, s.logprobs, s.version, t.group)
        for t in batch
        for s in t.steps
    ]
