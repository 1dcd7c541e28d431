"""Queues jobs for the model's thread, which takes all that wait as its next batch."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import Depends, Request

from tapwise.server.errors import RequestError
from tapwise.server.model import ServedModel
from tapwise.server.sampling import Job

MAX_WAITING = 2048  # replies
MAX_BATCH = 256

PauseMode = Literal["abort", "wait", "keep"]


class Worker:
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.paused = False
        self.asleep: set[str] = set()  # the engines' tags for what has left the GPU
        self.waiting: list[Job] = []
        self._running: list[Job] = []
        self._refusing = False
        self._thread = ThreadPoolExecutor(1, "model")
        self._batch_ended = asyncio.Event()

    @property
    def busy(self) -> bool:
        return any(not job.finish for job in self._running) or bool(self.waiting and not self.paused)

    async def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """On the model's thread, after the batch under way."""
        await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def submit(self, jobs: Sequence[Job]) -> None:
        if self._refusing or (self.asleep and not self.paused):
            state = "The server is asleep" if self.asleep else "Generation is paused"
            raise RequestError(f"{state}. Try again once it resumes", 503, code="engine_paused")
        if len(self.waiting) + len(jobs) > MAX_WAITING:
            raise RequestError(f"The queue of {MAX_WAITING} replies is full. Try again later", 429)
        self.waiting += jobs
        asyncio.get_running_loop().call_soon(self._advance)  # requests that came together go together

    def _advance(self) -> None:
        if self.waiting and not (self._running or self.paused or self.asleep):
            adapter = self.waiting[0].options.adapter
            self._running = [job for job in self.waiting if job.options.adapter == adapter][:MAX_BATCH]
            taken = set(self._running)
            self.waiting = [job for job in self.waiting if job not in taken]
            batch = asyncio.get_running_loop().run_in_executor(self._thread, self.model.run, self._running)
            batch.add_done_callback(self._end_batch)

    def _end_batch(self, _: object) -> None:
        ended, self._batch_ended, self._running = self._batch_ended, asyncio.Event(), []
        ended.set()
        self._advance()

    def abort(self, jobs: Iterable[Job] | None = None) -> None:
        """These jobs, or all. A running one ends at its next token."""
        for job in [*self.waiting, *self._running] if jobs is None else jobs:
            job.aborted = True
        for job in self.waiting:
            if job.aborted:
                job.version = self.model.version
                job.tell("abort")
        self.waiting = [job for job in self.waiting if not job.aborted]

    async def drain(self) -> None:
        """Wait for the jobs that are here now, but not for those that a pause holds."""
        jobs = [*self.waiting, *self._running]
        self._advance()
        while self._running and not all(job.finish for job in jobs):
            await self._batch_ended.wait()

    async def pause(self, mode: PauseMode, refuse: bool) -> None:
        """`keep` lets the batch under way end, and holds the rest. New jobs are refused, or held too."""
        self._refusing = refuse
        if mode == "wait":
            await self.drain()
        elif mode == "abort":
            self.abort()
        self.paused = True
        await self.drain()

    def resume(self) -> None:
        self.paused = self._refusing = False
        self._advance()

    async def sleep(self, tags: Iterable[str], discard: bool = False) -> None:
        self.asleep.update(tags)
        await self.call(self.model.vlm.path.forget)
        if "weights" in self.asleep:
            await self.call(self.model.offload, discard)

    async def wake(self, tags: Iterable[str]) -> None:
        if "weights" in (woken := set(tags)):
            await self.call(self.model.onload)
        self.asleep -= woken
        self._advance()


async def _worker(request: Request) -> Worker:
    return request.app.state.worker


TheWorker = Annotated[Worker, Depends(_worker)]
