"""PPO's credit: generalised advantage estimation over steps, from a critic's value of each prompt."""

from collections.abc import Sequence

from tapwise.algorithms.credit import Rollout, discounted, group_advantages


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Nothing is earned after the last step, however the episode ended: the checker has scored it."""
    following = [*values[1:], 0.0]
    errors = [reward + gamma * following[t] - values[t] for t, reward in enumerate(rewards)]
    return discounted(errors, gamma * lam)


def advantages_and_returns(
    batch: Sequence[Rollout], gamma: float, lam: float
) -> tuple[list[list[float]], list[list[float]]]:
    """The advantages are standardised over the whole batch. The returns are the critic's targets."""
    raw = [gae(rollout.rewards, rollout.values, gamma, lam) for rollout in batch]
    returns = [[a + v for a, v in zip(row, r.values, strict=True)] for row, r in zip(raw, batch, strict=True)]
    scaled = iter(group_advantages([advantage for row in raw for advantage in row]))
    return [[next(scaled) for _ in row] for row in raw], returns
