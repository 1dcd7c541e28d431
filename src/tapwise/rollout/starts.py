"""Keeps tasks that start solved out of every score and reward."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tapwise.core import Action, Episode, Reply, StopReason, Task
from tapwise.core.types import Turn

log = logging.getLogger(__name__)

_DONE = Action("terminate")


async def do_nothing(_: Turn) -> Reply:
    return Reply(_DONE)


def solved_at_start(episode: Episode) -> Episode:
    name = episode.task.template if episode.task else "the task"
    error = f"{name} starts solved: it succeeds when the agent does nothing. Mend its start state or its check"
    return replace(episode, reward=None, stop=StopReason.STARTS_SOLVED, error=error)


class Starts:
    """Remembers which instances doing nothing solves. Each that is checked costs a second reset."""

    def __init__(self) -> None:
        self._solved: dict[Task, bool] = {}
        self._told: set[str] = set()

    async def checked(
        self, task: Task, episode: Episode, idle: Callable[[], Awaitable[Episode]] | None, every: bool = False
    ) -> Episode:
        """`idle` plays the task with `do_nothing`. Without it, only an episode that itself did nothing can tell.

        A reward needs the check. A score needs it of `every` episode, or what it counts would depend on the agent.
        """
        if episode.reward or (every and episode.reward is not None):
            if episode.success and [step.reply.action for step in episode.steps] == [_DONE]:
                episode = solved_at_start(episode)
            elif idle:
                if task not in self._solved:
                    if (control := await idle()).reward is None:
                        return replace(episode, reward=None, stop=control.stop, error=control.error)
                    self._solved[task] = control.success
                episode = solved_at_start(episode) if self._solved[task] else episode
        if episode.stop == StopReason.STARTS_SOLVED and task.template not in self._told:
            self._told.add(task.template)
            log.warning("%s. Such episodes get no score", episode.error)
        return episode
