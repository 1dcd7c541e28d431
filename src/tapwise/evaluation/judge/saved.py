"""Saved episodes, and who said what of each."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tapwise.core import Episode, StopReason
from tapwise.data.checks import Checker
from tapwise.data.grids import Coordinates
from tapwise.data.images import Images
from tapwise.data.reading import readable_lines, to_episode
from tapwise.data.swipes import Swipes
from tapwise.evaluation.judge.panel import KEY, majority

_LOST = (StopReason.ENV_ERROR, StopReason.SERVER_ERROR, StopReason.STARTS_SOLVED)


class Saved(NamedTuple):
    episode: Episode  # as it was before any judge saw it
    checker: int | None
    vote: int | None
    replies: list[str]  # of the judges that agreed with the vote


def read_saved(
    path: Path, image_root: Path | None, swipes: Swipes, coordinates: Coordinates
) -> tuple[list[Saved], list[str]]:
    """The episodes that an agent played to their end, and why each of the others is left out."""
    saved, skipped = [], []
    for line in readable_lines(path, Checker(Images(path.parent, image_root, whole=True), swipes, coordinates)):
        episode = to_episode(path, line)
        if episode.stop in _LOST or (episode.error and episode.stop is None):
            skipped.append(f"{episode.source}: it was cut short ({episode.error or episode.stop})")
        elif any("prediction" in step.row for step in line.steps):
            skipped.append(f"{episode.source}: it is a replay, whose screens do not follow from the agent's actions")
        elif isinstance(record := episode.details.get(KEY), dict):
            saved.append(_judged(episode, record))
        else:  # other files' successes are assumed or claimed; only an environment that we ran has checked its own
            checked = line.row.get("reward") is not None and episode.env and episode.task and episode.stop
            saved.append(Saved(episode, int(episode.success) if checked else None, None, []))
    return saved, skipped


def _judged(episode: Episode, record: dict[str, Any]) -> Saved:
    checker, vote = (int(value) if value in (0, 1) else None for value in map(record.get, ("checker", "verdict")))
    votes = [one for one in record["votes"] if isinstance(one, dict)] if isinstance(record.get("votes"), list) else []
    if votes and majority([one.get("verdict") for one in votes]) is None:
        vote = None
    replies = [str(one.get("reply", "")) for one in votes if vote is not None and one.get("verdict") == vote]
    stop = next((stop for stop in StopReason if stop == record.get("stop_reason")), None)
    return Saved(replace(episode, stop=stop, error=None), checker, vote, replies)
