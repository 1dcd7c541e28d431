"""Success rates, with their uncertainty and their denominators."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib import metadata
from statistics import fmean
from typing import Any, NamedTuple

from tapwise import __version__
from tapwise.core import Episode, StopReason
from tapwise.core.intervals import Z95, wilson_interval

_LOST = {
    StopReason.ENV_ERROR: "env_errors",
    StopReason.SERVER_ERROR: "server_errors",
    StopReason.NO_VERDICT: "no_verdict",
    StopReason.STARTS_SOLVED: "starts_solved",
}


class Outcome(NamedTuple):
    """What scoring needs of an episode, without its screenshots."""

    template: str
    score: float
    success: bool
    false_claim: bool
    steps: int
    stop: StopReason | None
    error: str | None
    details: Mapping[str, Any]

    @property
    def lost(self) -> bool:
        return self.stop in _LOST

    @classmethod
    def read(cls, row: dict[str, Any]) -> "Outcome":
        facts = row["template"], row["reward"] or 0, row["is_successful"], row["false_claim"], len(row["steps"])
        return cls(*facts, StopReason(row["stop_reason"]), row.get("error"), row.get("details", {}))

    @classmethod
    def of(cls, episode: Episode) -> "Outcome":
        template = episode.task.template if episode.task else ""
        facts = template, episode.reward or 0, episode.success, episode.false_claim, len(episode.steps)
        return cls(*facts, episode.stop, episode.error, episode.details)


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
    """Lost episodes count as `env_errors`, `server_errors`, `no_verdict` or `starts_solved`, and nowhere else."""
    scored = [episode for episode in episodes if not episode.lost]
    outcomes = defaultdict(list)
    for episode in scored:
        outcomes[episode.template].append(episode.success)
    successes = sum(episode.success for episode in scored)
    # Playing an instance again says little more about unseen ones, so it does not narrow the interval.
    instances = len({(one.template, str(one.details.get("instance", f"#{i}"))) for i, one in enumerate(scored)})
    return {
        "success": successes / len(scored),
        "interval": wilson_interval(successes * instances / len(scored), instances),
        "mean_score": fmean(episode.score for episode in scored),
        "episodes": len(scored),
        "templates": len(outcomes),
        **{name: sum(episode.stop == stop for episode in episodes) for stop, name in _LOST.items()},
        "false_claims": sum(episode.false_claim for episode in scored),
        "mean_steps": fmean(episode.steps for episode in scored),
        "stop_reasons": dict(Counter(str(episode.stop) for episode in scored)),
        "by_template": {template: fmean(results) for template, results in outcomes.items()},
        **{f"by_{key}": rates for key in ("app", "difficulty") if (rates := _by(key, scored))},
    }


def _by(key: str, episodes: Sequence[Outcome]) -> dict[str, dict[str, float]]:
    outcomes = defaultdict(list)
    for episode in episodes:
        if key in episode.details:
            outcomes[str(episode.details[key])].append(episode.success)
    return {name: {"success": fmean(own), "episodes": len(own)} for name, own in sorted(outcomes.items())}


def versions() -> dict[str, str]:
    return {"tapwise": __version__} | {name: metadata.version(name) for name in ("torch", "transformers", "pillow")}
