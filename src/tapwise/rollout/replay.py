"""Replays recorded episodes, many at once."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from tapwise.core import Episode, Task
from tapwise.data.match import Rule
from tapwise.envs.replay import TEMPLATE, ReplayEnv
from tapwise.envs.settings import EnvSettings
from tapwise.policies.base import Policy
from tapwise.rollout.patches import Patches
from tapwise.rollout.pool import Pool


def replayable(episode: Episode) -> Episode:
    """Without its invalid steps, which left the screen as it was."""
    return replace(episode, steps=tuple(step for step in episode.steps if step.reply.action))


def replay(
    recorded: Sequence[Episode],
    policy: Policy,
    jobs: Sequence[tuple[int, int]],
    rule: Rule,
    patches: Patches,
    workers: int,
    on_done: Callable[[int, Episode], object],
    instructed: bool = False,
    runner: asyncio.Runner | None = None,
) -> None:
    """A job is an index into `recorded` and a seed. Each rollout goes to `on_done` with its job's number."""

    def finish(job: int, episode: Episode) -> None:
        source = recorded[jobs[job][0]]
        on_done(job, replace(episode, task=source.task, env=source.env, source=source.source))

    with Pool(EnvSettings(devices=workers), lambda _: ReplayEnv(recorded, rule, instructed), runner=runner) as pool:
        pool.stream(policy, [(Task(TEMPLATE, index), seed) for index, seed in jobs], finish, patches)
