"""Losses for each token."""

import torch
from torch import Tensor


def clipped_policy_loss(
    logprobs: Tensor,
    sampled: Tensor,
    advantages: Tensor,
    clip: float,
    high: float | None = None,
    dual: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective as a loss, and which tokens it clipped.

    `high` is DAPO's separate upper clip. `dual` caps the ratio of tokens with a negative advantage.
    """
    ratio = (logprobs - sampled).clamp(-20, 20).exp()
    free, bounded = ratio * advantages, ratio.clamp(1 - clip, 1 + (high or clip)) * advantages
    objective = torch.minimum(free, bounded)
    if dual:
        objective = torch.where((advantages < 0) & (ratio > dual), dual * advantages, objective)
    return -objective, objective != free


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The non-negative estimate r - 1 - log r of KL(policy || reference), capped so that no token rules an update."""
    log_ratio = (reference - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
