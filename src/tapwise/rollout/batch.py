"""A batch of jobs, from its start until it is whole or has failed."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tapwise.core import ConfigError, EnvError, Episode, ServerError, StopReason, Task
from tapwise.policies.base import Policy
from tapwise.rollout.patches import Patches

MIN_LOST = 64  # episodes, before a batch is given up ahead of its end
Judging = Literal["unchecked", "all", "none"]  # the tasks that the judge scores; with `none`, checkers rest too


def refuse_mostly_lost(lost: Sequence[tuple[StopReason | None, str | None]], total: int) -> None:
    """`lost` has each lost episode's stop reason and error. The commonest is named.

    A task that starts solved is no failure, so such tasks are refused only if they leave nothing to score.
    """
    failed = [(stop, error) for stop, error in lost if stop != StopReason.STARTS_SOLVED]
    if 2 * len(failed) > total:
        stop, error = Counter(failed).most_common(1)[0][0]
        kind, cause = (EnvError, "device") if stop == StopReason.ENV_ERROR else (ServerError, "server or judge")
        raise kind(f"{len(failed)} of {total} episodes were lost to {cause} failures, such as: {error}")
    if lost and len(lost) == total:
        error = next(error for stop, error in lost if stop == StopReason.STARTS_SOLVED)
        raise ConfigError(f"none of {total} episodes has a score; {error}")


@dataclass(eq=False)
class Job:
    number: int
    task: Task
    seed: int
    tried: set[int] = field(default_factory=set)  # the devices that it failed on
    failures: int = 0
    lost_devices: int = 0
    crashes: int = 0  # of workers that held it among others

    @property
    def suspect(self) -> bool:
        """It may be what kills workers, so no two such jobs run at once, and its next crashes cost retries."""
        return self.crashes >= 2


@dataclass(eq=False, repr=False)
class Started:
    """What `Pool.start` returns, for `Pool.finish` or `Pool.cancel`."""

    number: int
    policy: Policy
    jobs: Sequence[tuple[Task, int]]
    judging: Judging
    on_done: Callable[[int, Episode], object] | None = None  # without it, the episodes are kept
    patches: Patches = field(default_factory=Patches)
    scored: int | None = 0  # episodes that had a score beforehand. None: lost ones never end the batch
    every_start: bool = False  # whether failures too are checked for a start that is solved
    max_unanswered: int = field(init=False)
    begun: int = 0
    reported: int = 0
    unanswered: int = 0
    restarts: deque[Job] = field(default_factory=deque)
    episodes: dict[int, Episode] = field(default_factory=dict)
    lost: list[tuple[StopReason | None, str | None]] = field(default_factory=list)
    playing: set[asyncio.Task[Episode]] = field(default_factory=set)
    error: BaseException | None = None
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def next_job(self) -> Job:
        self.begun += 1
        return Job(self.begun - 1, *self.jobs[self.begun - 1])

    def report(self, job: Job, episode: Episode) -> None:
        """Raises if the batch is not worth going on with."""
        (self.on_done or self.episodes.__setitem__)(job.number, episode)
        self.reported += 1
        silent = episode.stop == StopReason.SERVER_ERROR and not episode.steps
        self.unanswered = self.unanswered + 1 if silent or episode.stop == StopReason.NO_VERDICT else 0
        if self.unanswered >= self.max_unanswered:
            raise ServerError(f"the server failed {self.unanswered} episodes running: {episode.error}")
        if episode.reward is None and self.scored is not None:
            self.lost.append((episode.stop, episode.error))
            if len(self.lost) >= MIN_LOST:  # failures end sooner, so those still running count as sound
                refuse_mostly_lost(self.lost, self.scored + self.begun)
