"""UI-S1's step rewards and advantages: as in the paper or, with `released`, as in its code."""

from collections.abc import Sequence
from statistics import fmean, pstdev, stdev

from tapwise.algorithms.credit import ROUNDING, Rollout
from tapwise.core import Step


def step_reward(step: Step, released: bool) -> float:
    """The paper gates each part on the one before: format, then type, then the exact action."""
    assert step.comparison
    if step.reply.action is None:
        return 0.0
    type_match, exact_match = step.comparison.verdict
    if not released:
        return 0.1 + 0.4 * type_match + 0.5 * (type_match and exact_match)
    accuracy = 1.0 if exact_match else 0.5 if type_match else 0.1
    accuracy = {"HARMFUL": 1 - accuracy, "NEUTRAL": 0.5}.get(step.comparison.recorded.labels.annotation, accuracy)
    return 0.1 * bool(step.reply.thought.strip()) + 0.9 * accuracy


def returns(rollout: Rollout, gamma: float, released: bool) -> list[float]:
    """Discounted up to the next mismatch. The paper counts that step's reward, and the code does not."""
    result, following = [], 0.0
    for step, reward in zip(reversed(rollout.steps), reversed(rollout.rewards), strict=True):
        matched = step.comparison and step.comparison.verdict.exact_match
        result.append(reward + gamma * following if matched else reward)
        following = result[-1] if matched or not released else 0.0
    return result[::-1]


def advantages(group: Sequence[Rollout], gamma: float, omega: float, released: bool) -> list[list[float]]:
    """The episode advantage plus omega times the step advantage, which compares the returns at one step."""
    if released:  # each step's own reward, among all steps of the group; a lone step keeps its reward
        rewards = [reward for rollout in group for reward in rollout.rewards]
        scores = iter(_standardised(rewards) if len(rewards) > 1 else rewards)
        totals = [[next(scores) for _ in rollout.rewards] for rollout in group]
    else:
        episode = _standardised([sum(rollout.rewards) for rollout in group])
        totals = [[score] * len(rollout.rewards) for score, rollout in zip(episode, group, strict=True)]
    discounted = [returns(rollout, gamma, released) for rollout in group]
    for t in range(max(map(len, discounted))):
        present = [i for i, row in enumerate(discounted) if t < len(row)]
        for i, score in zip(present, _standardised([discounted[i][t] for i in present]), strict=True):
            totals[i][t] += omega * score
    return totals


def spread(group: Sequence[Rollout], gamma: float, omega: float, released: bool) -> float:
    """What dynamic sampling compares with eta: the deviation of the advantages, or of the code's first returns."""
    if released:
        return pstdev([returns(rollout, gamma, True)[0] for rollout in group if rollout.steps] or [0])
    values = [value for row in advantages(group, gamma, omega, False) for value in row]
    return stdev(values) if len(values) > 1 else 0.0


def _standardised(values: Sequence[float]) -> list[float]:
    if max(values, default=0) - min(values, default=0) < ROUNDING:
        return [0.0] * len(values)
    mean, deviation = fmean(values), stdev(values) + 1e-6
    return [(value - mean) / deviation for value in values]
