"""Waiting on an event loop that may rest for a long time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_TICKS = 20


def expire(limit: asyncio.Timeout) -> None:
    if not limit.expired():
        limit.reschedule(0)


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """A time-out counted in ticks. However long the driver is busy elsewhere, that costs the server one tick."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TICKS, tick, left - 1)
        else:
            expire(limit)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            yield limit
        finally:
            timer.cancel()


class Changes:
    """A condition variable that needs no lock, so that plain functions can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()
