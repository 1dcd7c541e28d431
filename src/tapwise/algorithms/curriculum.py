"""Passes over the task pool, with FCF: failure curriculum filtering."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from random import Random
from typing import Any

from tapwise.algorithms.credit import ROUNDING
from tapwise.core import Task, TrainingStoppedError
from tapwise.core.seeds import derive_seed

PATIENCE, COOLDOWN = 2, 3  # in epochs


@dataclass
class _Record:
    failures: int = 0  # epochs running in which its group was hopeless
    cooled: int = 0  # epochs begun since its cooldown started


def hopeless(rewards: Sequence[float]) -> bool:
    """No rollout earned anything, and none did better than another."""
    return max(rewards) <= 0 and max(rewards) - min(rewards) < ROUNDING


class Curriculum:
    def __init__(self, tasks: Sequence[Task], seed: int, filtering: bool) -> None:
        self._seed, self._filtering = seed, filtering
        self._records = {task: _Record() for task in tasks}
        self._queue: list[Task] = []
        self.epoch = 0

    def draw(self, count: int) -> list[Task]:
        """The epoch's next tasks. An epoch's last batch may be short."""
        while not self._queue:
            self._begin_epoch()
        drawn, self._queue = self._queue[:count], self._queue[count:]
        return drawn

    def report(self, task: Task, solved: bool) -> None:
        if solved:
            self._records[task] = _Record()
        elif self._filtering:
            self._records[task].failures += 1

    def _begin_epoch(self) -> None:
        self.epoch += 1
        rng = Random(derive_seed(self._seed, "curriculum", self.epoch))
        for task, record in self._records.items():
            record.cooled += record.failures >= PATIENCE
            if not record.cooled or (record.cooled <= COOLDOWN and rng.random() < math.exp(-record.failures)):
                self._queue.append(task)
        if self.counts()["removed"] == len(self._records):
            raise TrainingStoppedError(
                f"the task pool is empty: all {len(self._records)} tasks kept failing and were removed. "
                "Start from a stronger model, add easier tasks, or set rl.fcf=false"
            )
        rng.shuffle(self._queue)

    def counts(self) -> dict[str, int]:
        cooled = [record.cooled for record in self._records.values()]
        return {"cooling": sum(0 < n <= COOLDOWN for n in cooled), "removed": sum(n > COOLDOWN for n in cooled)}

    def state(self) -> dict[str, Any]:
        failing = [[*astuple(task), *astuple(record)] for task, record in self._records.items() if record.failures]
        return {"epoch": self.epoch, "queue": [astuple(task) for task in self._queue], "failing": failing}

    def restore(self, state: dict[str, Any]) -> None:
        self.epoch, self._queue = state["epoch"], [Task(*task) for task in state["queue"]]
        self.inherit(state)

    def inherit(self, state: dict[str, Any]) -> int:
        """Take over the failure history of the tasks that are in this pool too, and say how many those are."""
        failing = {Task(template, seed): _Record(*record) for template, seed, *record in state["failing"]}
        shared = {task: record for task, record in failing.items() if task in self._records}
        self._records |= shared
        return len(shared)
