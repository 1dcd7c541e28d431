"""Gives jobs to free devices, and starts again the episodes that a device lost."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from tapwise.cluster.clock import Clock
from tapwise.core import DeviceLostError, EnvError, Episode, StopReason
from tapwise.envs.settings import EnvSettings
from tapwise.rollout.batch import Job, Started
from tapwise.rollout.batcher import Batcher
from tapwise.rollout.devices import Devices
from tapwise.rollout.lease import Lease
from tapwise.rollout.patches import Ask
from tapwise.rollout.quarantine import Quarantine

Play = Callable[[Started, Job, int, Lease, Ask], Coroutine[Any, Any, Episode]]


class Dispatcher:
    """Each attempt at a job is a task of its own. Batches are served oldest first, and restarts before new jobs."""

    def __init__(
        self,
        settings: EnvSettings,
        devices: Devices,
        clock: Clock,
        patience: float | None,
        play: Play,
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        self._settings, self._devices, self._clock, self._patience = settings, devices, clock, patience
        self._play, self._loop = play, loop
        self.quarantine = Quarantine(settings.size, settings.retries, self._dispatch)
        self.leases = [Lease(settings, clock, partial(devices.discard, device)) for device in range(settings.size)]
        self.batches: list[Started] = []
        self.busy: set[int] = set()
        self.restarted = 0
        self._on_trial = False  # whether a suspect job is running
        self._batchers: dict[int, Batcher] = {}  # by the id of their policy

    def add(self, batch: Started) -> None:
        self.batches.append(batch)
        self.quarantine.next_round()  # which dispatches

    def end(self, batch: Started, error: BaseException | None = None) -> None:
        if batch in self.batches:
            self.batches.remove(batch)
        if not batch.over.is_set():
            batch.error = error
            batch.over.set()
            for task in batch.playing:
                task.cancel()

    def _dispatch(self) -> None:
        idle = self.quarantine.usable - self.busy
        for batch in self.batches:
            for _ in range(len(batch.restarts)):
                if not idle:
                    break
                job = batch.restarts.popleft()
                if not (job.suspect and self._on_trial) and (choices := idle & self.quarantine.best(job.tried)):
                    idle.remove(device := min(choices))
                    self._begin(batch, job, device)
                else:
                    batch.restarts.append(job)
            for device in sorted(idle)[: len(batch.jobs) - batch.begun]:
                idle.remove(device)
                self._begin(batch, batch.next_job(), device)
        if not self.quarantine.usable:
            cause = self.quarantine.last_reason
            error = EnvError(f"episodes were lost to device failures until no device was left. The last: {cause}")
            for batch in list(self.batches):
                self.end(batch, error)

    def _begin(self, batch: Started, job: Job, device: int) -> None:
        if not (batcher := self._batchers.get(id(batch.policy))):
            batcher = self._batchers[id(batch.policy)] = Batcher(batch.policy, self._clock, self._patience)
        batcher.join(key := (batch.number, job.number))
        self.busy.add(device)
        self._on_trial |= job.suspect
        task = self._loop().create_task(self._play(batch, job, device, self.leases[device], partial(batcher.ask, key)))
        batch.playing.add(task)
        task.add_done_callback(partial(self._ended, batch, job, device, batcher))

    def _ended(self, batch: Started, job: Job, device: int, batcher: Batcher, task: asyncio.Task[Episode]) -> None:
        batch.playing.remove(task)
        self.busy.remove(device)
        self._on_trial &= not job.suspect
        batcher.leave((batch.number, job.number))
        try:
            episode = self._settle(batch, job, device, task)
            if episode and not batch.over.is_set():
                batch.report(job, episode)
                if batch.reported == len(batch.jobs):
                    self.end(batch)
        except BaseException as error:  # raised again on the caller's side
            self.end(batch, error)
        self._dispatch()
        if not batcher.running:
            self._batchers.pop(id(batcher.policy)).close()

    def _settle(self, batch: Started, job: Job, device: int, task: asyncio.Task[Episode]) -> Episode | None:
        """The job's episode, or None if it is to start again."""
        try:
            episode = task.result()
        except DeviceLostError as error:
            self.quarantine.add(device, str(error))
            if self._devices.lost(device):
                self.leases[device].replace()
            job.lost_devices += 1
            episode = Episode("", (), None, StopReason.ENV_ERROR, job.task, self._settings.name, str(error))
            again = job.lost_devices <= self._settings.size
        else:
            if episode.stop != StopReason.ENV_ERROR:
                self.quarantine.passed(device)
                return episode
            self._blame(job, device, str(episode.error))
            if self._devices.worker_died(device) and not job.suspect:
                job.crashes += 1
            else:
                job.failures += 1
            again = job.failures <= self._settings.retries
        if not again:
            return episode
        batch.restarts.append(job)
        self.restarted += 1
        return None

    def _blame(self, job: Job, device: int, reason: str) -> None:
        if self._devices.worker_died(device):
            return
        job.tried.add(device)
        if self.leases[device].expired and len(self.quarantine.usable) > 1:
            self.quarantine.add(device, reason)
        else:
            self.quarantine.failed(device, reason)
