"""Runs episodes concurrently on a pool of devices."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from tapwise.core import ConfigError, DeviceLostError, EnvError, Episode, ServerError, StopReason, Task
from tapwise.core.seeds import Split
from tapwise.envs import Env
from tapwise.envs.base import BaseEnv
from tapwise.envs.checker import check_methods
from tapwise.envs.settings import EnvSettings
from tapwise.policies.base import Policy
from tapwise.rollout.batcher import Batcher
from tapwise.rollout.bench import Bench
from tapwise.rollout.episode import Judge, run_episode
from tapwise.rollout.patches import Ask, Patches

log = logging.getLogger(__name__)

MAX_UNANSWERED = 8  # episodes running that got no reply at all, or no verdict
PATIENCE = 0.25  # seconds that a real device waits for the others to join its batch
Judging = Literal["unchecked", "all", "none"]  # the tasks that the judge scores; with `none`, checkers rest too


def refuse_mostly_lost(lost: Sequence[tuple[StopReason | None, str | None]], total: int) -> None:
    """`lost` has each lost episode's stop reason and error."""
    if 2 * len(lost) > total:
        stop, error = lost[0]
        kind, cause = (EnvError, "device") if stop == StopReason.ENV_ERROR else (ServerError, "server or judge")
        raise kind(f"{len(lost)} of {total} episodes were lost to {cause} failures, such as: {error}")


class _Unscored:
    """Stands where the judge would, for episodes that are played only to be looked at."""

    async def score(self, episode: Episode) -> Episode:
        return replace(episode, reward=0.0)

    def describe(self) -> dict[str, Any]:
        return {}


class Pool:
    """Owns the devices and the event loop that they live on. Use it as a context manager."""

    def __init__(
        self, settings: EnvSettings, make: Callable[[int], Env] | None = None, judge: Judge | None = None
    ) -> None:
        self.settings, self._make, self.judge = settings, make or settings.make, judge
        self.envs = [self._make(0)]
        check_methods(self.envs[0])
        self.hooks = self.envs[0] if isinstance(self.envs[0], BaseEnv) else BaseEnv()
        self.budgets = settings.budgets(self.envs[0])
        self.runner = asyncio.Runner()
        self._bench = Bench(settings.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        async def close_all() -> None:
            """One that fails to close must not leave the others open."""
            closing = [env.close() for env in self.envs if hasattr(env, "close")]
            for error in filter(None, await asyncio.gather(*closing, return_exceptions=True)):
                if isinstance(error, BaseException):
                    log.warning("a device did not close: %s", error)

        with self.runner:
            self.runner.run(close_all())

    def draw(self, split: Split, count: int | None, *key: int | str) -> list[Task]:
        tasks = self.hooks.draw(list(self.budgets), split, count, *key)
        if not self.judge and (task := next((task for task in tasks if self.hooks.judged(task.template)), None)):
            raise ConfigError(f"{task.template} has no checker, so it needs a judge; set judge.models")
        return tasks

    def run(
        self,
        policy: Policy,
        jobs: Sequence[tuple[Task, int]],
        on_done: Callable[[], object] | None = None,
        judging: Judging = "unchecked",
    ) -> list[Episode]:
        """An episode for each task and seed, in order. Raises if most were lost."""
        done: dict[int, Episode] = {}

        def keep(job: int, episode: Episode) -> None:
            done[job] = episode
            if on_done:
                on_done()

        self.stream(policy, jobs, keep, judging=judging)
        refuse_mostly_lost([(e.stop, e.error) for e in done.values() if e.reward is None], len(jobs))
        return [done[job] for job in range(len(jobs))]

    def stream(
        self,
        policy: Policy,
        jobs: Sequence[tuple[Task, int]],
        on_done: Callable[[int, Episode], object],
        patches: Patches | None = None,
        judging: Judging = "unchecked",
    ) -> None:
        """Hands over each episode, with its job's number, as it ends. Raises if the server or every device is down."""
        queue, unanswered = deque(enumerate(jobs)), 0

        async def work(device: int, batcher: Batcher) -> None:
            nonlocal unanswered
            while queue and device not in self._bench:
                job, (task, seed) = entry = queue.popleft()
                try:
                    ask = partial(batcher.ask, job)
                    episode = await self._play(
                        self.envs[device], policy, ask, task, seed, patches or Patches(), judging
                    )
                except DeviceLostError as error:
                    queue.appendleft(entry)
                    self._bench.set_aside(device, str(error))
                    break
                on_done(job, episode)
                self._bench.report(device, episode)
                failed = episode.stop == StopReason.NO_VERDICT or (
                    episode.stop == StopReason.SERVER_ERROR and not episode.steps
                )
                if (unanswered := unanswered + 1 if failed else 0) >= MAX_UNANSWERED:
                    raise ServerError(f"the server failed {unanswered} episodes running: {episode.error}")
            await batcher.leave()

        async def work_all(devices: list[int]) -> None:
            batcher = Batcher(policy, len(devices), PATIENCE if isinstance(self.envs[0], BaseEnv) else None)
            try:
                async with asyncio.TaskGroup() as group:
                    for device in devices:
                        group.create_task(work(device, batcher))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        if jobs:
            self.hooks.preflight()
        self._bench.next_round()
        while queue:  # again only if a device was lost after the others had left
            devices = self._bench.usable()[: len(queue)]
            self.envs += [self._make(i) for i in range(len(self.envs), devices[-1] + 1)]
            self.runner.run(work_all(devices))

    async def _play(
        self, env: Env, policy: Policy, ask: Ask, task: Task, seed: int, patches: Patches, judging: Judging
    ) -> Episode:
        judge = self.judge if judging == "all" or self.hooks.judged(task.template) else None
        if isinstance(env, BaseEnv):
            env.tree_need = "optional" if judge and policy.tree_need == "none" else policy.tree_need
        if judging == "none":
            judge = _Unscored()
        for _ in range(1 + self.settings.retries):
            episode = await run_episode(
                env, ask, task, seed, self.budgets[task.template], self.settings, patches, judge
            )
            if episode.stop != StopReason.ENV_ERROR:
                break
        return episode
