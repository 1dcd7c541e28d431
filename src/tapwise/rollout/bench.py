"""Keeps failing devices out of the pool, and gives them another try from time to time."""

import logging
from collections import Counter

from tapwise.core import EnvError, Episode, StopReason

log = logging.getLogger(__name__)

MAX_LOST_RUNNING = 5  # episodes, each after its retries


class Bench:
    """A round is one batch of episodes. Each time running that a device is set aside, it sits out twice as many."""

    def __init__(self, devices: int) -> None:
        self._devices, self._cause = devices, ""
        self._waits: dict[int, int] = {}
        self._told: set[str] = set()
        self._times, self._lost = Counter[int](), Counter[int]()

    def __contains__(self, device: int) -> bool:
        return device in self._waits

    def next_round(self) -> None:
        waits = {device: rounds - 1 for device, rounds in self._waits.items() if rounds > 1}
        self._waits = waits if len(waits) < self._devices else {}

    def usable(self) -> list[int]:
        if len(self._waits) == self._devices:
            raise EnvError(f"episodes were lost to device failures until no device was left. The last: {self._cause}")
        return [device for device in range(self._devices) if device not in self._waits]

    def report(self, device: int, episode: Episode) -> None:
        if episode.stop != StopReason.ENV_ERROR:
            self._lost[device] = self._times[device] = 0
            return
        self._lost[device] += 1
        if self._lost[device] >= MAX_LOST_RUNNING:
            self.set_aside(device, f"it lost {self._lost.pop(device)} episodes running: {episode.error}")

    def set_aside(self, device: int, cause: str) -> None:
        self._waits[device], self._cause = 2 ** self._times[device], cause
        self._times[device] += 1
        if cause not in self._told:
            self._told.add(cause)
            log.warning("device %d is set aside: %s", device + 1, cause)
