"""An episode's hold on a device: one call at a time, each with a time-out."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tapwise.cluster.clock import Clock, abandon
from tapwise.core import EnvError
from tapwise.envs.settings import EnvSettings

log = logging.getLogger(__name__)

T = TypeVar("T")


class Lease:
    """`discard` gives the device up, so that the next episode gets a new environment, and returns its closing."""

    def __init__(self, settings: EnvSettings, clock: Clock, discard: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._limits, self._clock, self._discard = settings.time_limits(), clock, discard
        self._call: asyncio.Future[Any] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._context = contextvars.copy_context()  # what an environment sets in one call, it finds in the next
        self.expired = False

    async def begin(self) -> None:
        """A cancelled episode's last call runs on, since a device cannot be stopped halfway through a step."""
        self.expired = False
        if call := self._call:
            if not await self._clock.wait(call, self._limits["reset"]):
                self.replace()
            abandon(call)
            self._call = None
        await self.closed()

    async def call(self, name: str, work: Awaitable[T]) -> T:
        async def run() -> T:
            return await work

        limit = self._limits["reset" if name == "reset" else "step"]
        call = self._call = asyncio.create_task(run(), context=self._context)
        if not await self._clock.wait(call, limit):
            self.expired = True
            self.replace()
            raise EnvError(f"the device's {name} did not end within {limit:g} s")
        self._call = None
        return call.result()

    def replace(self) -> None:
        async def close(call: asyncio.Future[Any] | None, closing: Awaitable[None]) -> None:
            if call:
                await asyncio.wait([call])
            try:
                await closing
            except Exception as error:
                log.warning("a device did not close: %s", error)

        if self._call:
            abandon(self._call)
        if not self._closing:  # else no episode has had the device since it was given up
            self._closing = asyncio.create_task(close(self._call, self._discard()))
        self._call = None

    async def closed(self) -> None:
        if self._closing and not await self._clock.wait(self._closing, self._limits["step"]):
            log.warning("a device did not close within %g s", self._limits["step"])
            abandon(self._closing)
        self._closing = None
