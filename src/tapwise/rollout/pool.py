"""Runs episodes concurrently on a pool of devices."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from tapwise.core import EnvError, Episode, Reply, ServerError, StopReason, Task
from tapwise.core.types import Turn
from tapwise.envs import Env
from tapwise.envs.checker import check_methods
from tapwise.envs.settings import EnvSettings
from tapwise.policies.base import Policy
from tapwise.rollout.episode import run_episode
from tapwise.rollout.patches import Patches

MAX_UNANSWERED = 8  # episodes running that got no reply at all


class _Batcher:
    """Calls a batched policy once every worker is waiting, in job order, so that no batch depends on timing."""

    def __init__(self, policy: Policy, workers: int) -> None:
        self._policy, self._workers = policy, workers
        self._waiting: dict[int, tuple[Turn, asyncio.Future[Reply | None]]] = {}

    async def ask(self, job: int, turn: Turn) -> Reply | None:
        if not self._policy.batched:
            await asyncio.sleep(0)  # a scripted policy on an in-process device would otherwise never yield
            return (await self._policy.act([turn]))[0]
        future = asyncio.get_running_loop().create_future()
        self._waiting[job] = turn, future
        await self._flush()
        return await future

    async def leave(self) -> None:
        self._workers -= 1
        await self._flush()

    async def _flush(self) -> None:
        if self._waiting and len(self._waiting) == self._workers:
            batch = [self._waiting.pop(job) for job in sorted(self._waiting)]
            for (_, future), reply in zip(batch, await self._policy.act([turn for turn, _ in batch]), strict=True):
                if not future.cancelled():
                    future.set_result(reply)


class Pool:
    """Owns the devices and the event loop that they live on. Use it as a context manager."""

    def __init__(self, settings: EnvSettings, make: Callable[[int], Env] | None = None) -> None:
        self.settings, self._make = settings, make or settings.make
        self.envs = [self._make(0)]
        check_methods(self.envs[0])
        self.budgets = settings.budgets(self.envs[0])
        self.runner = asyncio.Runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.runner:
            for env in self.envs:
                if close := getattr(env, "close", None):
                    self.runner.run(close())

    def run(
        self, policy: Policy, jobs: Sequence[tuple[Task, int]], on_done: Callable[[], object] | None = None
    ) -> list[Episode]:
        """An episode for each task and seed, in order. Raises if most were lost to their devices or the server."""
        done: dict[int, Episode] = {}

        def keep(job: int, episode: Episode) -> None:
            done[job] = episode
            if on_done:
                on_done()

        self.stream(policy, jobs, keep, Patches())
        lost = [episode for episode in done.values() if episode.reward is None]
        if 2 * len(lost) > len(jobs):
            kind, cause = (EnvError, "device") if lost[0].stop == StopReason.ENV_ERROR else (ServerError, "server")
            raise kind(f"{len(lost)} of {len(jobs)} episodes were lost to {cause} failures, such as: {lost[0].error}")
        return [done[job] for job in range(len(jobs))]

    def stream(
        self,
        policy: Policy,
        jobs: Sequence[tuple[Task, int]],
        on_done: Callable[[int, Episode], object],
        patches: Patches,
    ) -> None:
        """Hands over each episode, with its job's number, as it ends. Raises ServerError if the server is down."""
        workers = min(self.settings.size, len(jobs))
        self.envs += [self._make(i) for i in range(len(self.envs), workers)]
        queue, batcher, unanswered = deque(enumerate(jobs)), _Batcher(policy, workers), 0

        async def work(env: Env) -> None:
            nonlocal unanswered
            while queue:
                job, (task, seed) = queue.popleft()
                ask, budget = partial(batcher.ask, job), self.budgets[task.template]
                for _ in range(1 + self.settings.retries):
                    episode = await run_episode(env, ask, task, seed, budget, self.settings, patches)
                    if episode.stop != StopReason.ENV_ERROR:
                        break
                on_done(job, episode)
                unanswered = unanswered + 1 if episode.stop == StopReason.SERVER_ERROR and not episode.steps else 0
                if unanswered >= MAX_UNANSWERED:
                    raise ServerError(f"the server failed {unanswered} episodes running: {episode.error}")
            await batcher.leave()

        async def work_all() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for env in self.envs[:workers]:
                        group.create_task(work(env))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        self.runner.run(work_all())
