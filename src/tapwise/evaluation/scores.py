"""Success rates, with their uncertainty and their denominators."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib import metadata
from statistics import fmean
from typing import Any, NamedTuple

from tapwise import __version__
from tapwise.core import Episode, StopReason

Z95 = 1.959964


class Outcome(NamedTuple):
    """What scoring needs of an episode, without its screenshots."""

    template: str
    success: bool
    false_claim: bool
    steps: int
    stop: StopReason | None

    @classmethod
    def of(cls, episode: Episode) -> "Outcome":
        template = episode.task.template if episode.task else ""
        return cls(template, episode.success, episode.false_claim, len(episode.steps), episode.stop)


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """The 95% interval for a success rate."""
    z = Z95
    centre, spread = successes + z * z / 2, z * math.sqrt(successes * (count - successes) / count + z * z / 4)
    return max(0.0, (centre - spread) / (count + z * z)), min(1.0, (centre + spread) / (count + z * z))


def ratio_interval(parts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The 95% interval for total hits over total tries, given both for each episode, whose steps are not independent.

    Two perfect and two failed episodes of the mean size are added, so that it has a width when all episodes agree.
    """
    size = fmean(tries for _, tries in parts)
    padded = [*parts, (0, size), (0, size), (size, size), (size, size)]
    rate, centre = (sum(hits for hits, _ in rows) / (size * len(rows)) for rows in (parts, padded))
    spread = Z95 * math.sqrt(sum((hits - centre * tries) ** 2 for hits, tries in padded)) / (size * len(padded))
    return max(0.0, min(rate, centre - spread)), min(1.0, max(rate, centre + spread))


def summarise(episodes: Sequence[Outcome]) -> dict[str, Any]:
    """Lost episodes count as `env_errors` or `server_errors`, and nowhere else."""
    scored = [episode for episode in episodes if episode.stop not in (StopReason.ENV_ERROR, StopReason.SERVER_ERROR)]
    outcomes = defaultdict(list)
    for episode in scored:
        outcomes[episode.template].append(episode.success)
    successes = sum(episode.success for episode in scored)
    return {
        "success": successes / len(scored),
        "interval": wilson_interval(successes, len(scored)),
        "episodes": len(scored),
        "templates": len(outcomes),
        "env_errors": sum(episode.stop == StopReason.ENV_ERROR for episode in episodes),
        "server_errors": sum(episode.stop == StopReason.SERVER_ERROR for episode in episodes),
        "false_claims": sum(episode.false_claim for episode in scored),
        "mean_steps": fmean(episode.steps for episode in scored),
        "stop_reasons": dict(Counter(str(episode.stop) for episode in scored)),
        "by_template": {template: fmean(results) for template, results in outcomes.items()},
    }


def versions() -> dict[str, str]:
    return {"tapwise": __version__} | {name: metadata.version(name) for name in ("torch", "transformers", "pillow")}
