"""The scores of replayed episodes: UI-S1's SOP, and AndroidControl's step accuracies."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tapwise.core import ConfigError, Episode, StopReason
from tapwise.core.intervals import wilson_interval
from tapwise.evaluation.scores import ratio_interval


class Judged(NamedTuple):
    """One recorded step. A step that got no reply matches nothing."""

    action: str
    answered: bool = False
    invalid: bool = False
    type_match: bool = False
    exact_match: bool = False


class Replayed(NamedTuple):
    """What scoring needs of a replayed episode, without its screenshots."""

    steps: tuple[Judged, ...]  # every recorded one
    stop: str

    @classmethod
    def of(cls, recorded: Episode, verdicts: Sequence[tuple[bool, bool, bool]], stop: str) -> "Replayed":
        """`verdicts` has, for each reply: whether it was invalid, matched in type, and matched exactly."""
        names = [step.reply.action.name for step in recorded.steps if step.reply.action]
        answered = [Judged(name, True, *verdict) for name, verdict in zip(names, verdicts, strict=False)]
        return cls((*answered, *map(Judged, names[len(answered) :])), stop)

    @classmethod
    def judged(cls, recorded: Episode, rollout: Episode) -> "Replayed":
        verdicts = [(not s.reply.action, *s.comparison.verdict) for s in rollout.steps if s.comparison]
        return cls.of(recorded, verdicts, str(rollout.stop))

    @classmethod
    def read(cls, recorded: Episode, row: dict[str, Any]) -> "Replayed":
        predictions = [step["prediction"] for step in row["steps"]]
        verdicts = [(p["action_content"] is None, p["type_match"], p["exact_match"]) for p in predictions]
        return cls.of(recorded, verdicts, row["stop_reason"])

    @property
    def matched(self) -> int:
        """The steps before the first mismatch."""
        return len(list(takewhile(lambda step: step.exact_match, self.steps)))


def none_fitted(episodes: Sequence[Replayed]) -> bool:
    return all(one.stop == StopReason.PROMPT_TOO_LONG and not one.steps[0].answered for one in episodes)


def sop_scores(episodes: Sequence[Replayed]) -> dict[str, Any]:
    progress = [episode.matched / len(episode.steps) for episode in episodes]
    successes, count = progress.count(1), len(episodes)
    pg, tsr = sum(progress) / count, successes / count
    intervals = {
        "pg": ratio_interval([(share, 1) for share in progress]),
        "tsr": wilson_interval(successes, count),
        "score": ratio_interval([((share + (share == 1)) / 2, 1) for share in progress]),
    }
    answered = [step for episode in episodes for step in episode.steps if step.answered]
    return {"pg": pg, "tsr": tsr, "score": (pg + tsr) / 2, "intervals": intervals, **_counts(episodes, answered)}


def step_scores(episodes: Sequence[Replayed]) -> dict[str, Any]:
    """Grounding is over the recorded taps that got a reply of the right type."""

    def parts(counts: Callable[[Judged], bool], hit: Callable[[Judged], bool]) -> list[tuple[float, float]]:
        chosen = [list(filter(counts, episode.steps)) for episode in episodes]
        return [(sum(map(hit, steps)), len(steps)) for steps in chosen if steps]

    measures = {
        "type_accuracy": parts(lambda _: True, lambda s: s.type_match),
        "grounding_accuracy": parts(
            lambda s: s.type_match and s.action in ("click", "long_press"), lambda s: s.exact_match
        ),
        "step_accuracy": parts(lambda _: True, lambda s: s.exact_match),
    }
    tries = {name: sum(n for _, n in rows) for name, rows in measures.items()}
    return {
        **{name: sum(hits for hits, _ in rows) / tries[name] if rows else None for name, rows in measures.items()},
        "intervals": {name: ratio_interval(rows) for name, rows in measures.items() if rows},
        "grounding_steps": tries["grounding_accuracy"],
        **_counts(episodes, [step for episode in episodes for step in episode.steps]),
    }


def _counts(episodes: Sequence[Replayed], steps: Sequence[Judged]) -> dict[str, Any]:
    if none_fitted(episodes):
        raise ConfigError(
            f"no prompt of the {len(episodes)} episodes fitted the model, so there is no score. Lower "
            "dialect.max_pixels, or raise the model's or the server's limit on a prompt's tokens"
        )
    totals = Counter(step.action for step in steps)
    typed = Counter(step.action for step in steps if step.type_match)
    exact = Counter(step.action for step in steps if step.exact_match)
    return {
        "episodes": len(episodes),
        "steps": len(steps),
        "invalid_replies": sum(step.invalid for step in steps),
        "stop_reasons": dict(sorted(Counter(episode.stop for episode in episodes).items())),
        "by_action": {
            name: {"steps": n, "type_accuracy": typed[name] / n, "accuracy": exact[name] / n}
            for name, n in sorted(totals.items())
        },
    }
