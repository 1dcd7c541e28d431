"""Runs episodes concurrently on a pool of devices."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from tapwise.core import EnvError, Episode, Reply, Task
from tapwise.core.types import Turn
from tapwise.envs import Env
from tapwise.envs.checker import check_methods
from tapwise.envs.settings import EnvSettings
from tapwise.policies.base import Policy
from tapwise.rollout.episode import run_episode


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

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings
        self.envs = [settings.make()]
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
        """An episode for each task and seed, in order. Raises EnvError if most were lost to their devices."""
        workers = min(self.settings.size, len(jobs))
        self.envs += [self.settings.make(i) for i in range(len(self.envs), workers)]
        queue, batcher = deque(enumerate(jobs)), _Batcher(policy, workers)
        done: dict[int, Episode] = {}

        async def work(env: Env) -> None:
            while queue:
                job, (task, seed) = queue.popleft()
                for _ in range(1 + self.settings.retries):
                    ask = partial(batcher.ask, job)
                    done[job] = await run_episode(env, ask, task, seed, self.budgets[task.template], self.settings)
                    if done[job].reward is not None:
                        break
                if on_done:
                    on_done()
            await batcher.leave()

        async def work_all() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for env in self.envs[:workers]:
                        group.create_task(work(env))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        self.runner.run(work_all())
        errors = [episode.error for episode in done.values() if episode.reward is None]
        if 2 * len(errors) > len(jobs):
            raise EnvError(f"{len(errors)} of {len(jobs)} episodes were lost to device failures, such as: {errors[0]}")
        return [done[job] for job in range(len(jobs))]
