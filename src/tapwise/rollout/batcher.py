"""Gathers the turns of running episodes into one call of a local model."""

import asyncio

from tapwise.core import Reply
from tapwise.core.types import Turn
from tapwise.policies.base import Policy


class Batcher:
    """Calls a batched policy once every worker is waiting, in job order, so that no batch depends on timing.

    With `patience`, it waits no longer than that: one device that boots must not hold up the others.
    """

    def __init__(self, policy: Policy, workers: int, patience: float | None) -> None:
        self._policy, self._workers, self._patience = policy, workers, patience
        self._waiting: dict[int, tuple[Turn, asyncio.Future[Reply | None]]] = {}

    async def ask(self, job: int, turn: Turn) -> Reply | None:
        if not self._policy.batched:
            await asyncio.sleep(0)  # a scripted policy on an in-process device would otherwise never yield
            return (await self._policy.act([turn]))[0]
        future = asyncio.get_running_loop().create_future()
        self._waiting[job] = turn, future
        await self._flush()
        if self._patience and not (await asyncio.wait([future], timeout=self._patience))[0]:
            await self._flush(now=True)
        return await future

    async def leave(self) -> None:
        self._workers -= 1
        await self._flush()

    async def _flush(self, now: bool = False) -> None:
        if self._waiting and (now or len(self._waiting) == self._workers):
            batch = [self._waiting.pop(job) for job in sorted(self._waiting)]
            for (_, future), reply in zip(batch, await self._policy.act([turn for turn, _ in batch]), strict=True):
                if not future.cancelled():
                    future.set_result(reply)
