"""Time that passes only while the event loop turns."""

import asyncio
from typing import Any

TICK = 0.05


class Clock:
    """The loop rests during a checkpoint or a local model's batch. However long that takes, it is one tick."""

    def __init__(self) -> None:
        self._now, self._running = 0.0, True

    def stop(self) -> None:
        self._running = False

    def _tick(self) -> None:
        self._now += TICK
        if self._running:
            asyncio.get_running_loop().call_later(TICK, self._tick)

    @property
    def now(self) -> float:
        if not self._now:
            self._tick()
        return self._now

    async def wait(self, future: asyncio.Future[Any], seconds: float) -> bool:
        """Whether it was done in time. It is never cancelled."""
        deadline = self.now + seconds
        while not future.done() and self.now < deadline:
            await asyncio.wait([future], timeout=max(deadline - self.now, TICK))
        return future.done()


def abandon(future: asyncio.Future[Any]) -> None:
    """Cancel it, and keep asyncio from complaining that nobody read its error."""
    future.cancel()
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
