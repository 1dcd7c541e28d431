"""Keeps failing devices out of the pool, and gives them another try from time to time."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Set

log = logging.getLogger(__name__)

MAX_LOST_RUNNING = 5  # episodes, each after its retries
FIRST_WAIT = 120  # seconds
MAX_DOUBLINGS = 6


class Quarantine:
    """A device sits out one batch of episodes or `FIRST_WAIT`, whichever ends first, and each time running twice that.

    Then an episode is its health check.
    """

    def __init__(self, devices: int, retries: int, on_release: Callable[[], object]) -> None:
        self.usable, self.reasons, self.last_reason = set(range(devices)), dict[int, str](), ""
        self._max_failures, self._on_release = MAX_LOST_RUNNING * (1 + retries), on_release
        self._suspect: set[int] = set()  # its last attempt failed
        self._waits: dict[int, tuple[int, asyncio.TimerHandle]] = {}
        self._times, self._failures = Counter[int](), Counter[int]()
        self._told = deque[str](maxlen=1024)

    def best(self, tried: Set[int]) -> Set[int]:
        """Where an episode should start again that failed on the devices `tried`."""
        others = self.usable - tried
        return others - self._suspect or others or self.usable

    def passed(self, device: int) -> None:
        self._suspect.discard(device)
        del self._failures[device], self._times[device]

    def failed(self, device: int, reason: str) -> None:
        self._suspect.add(device)
        self._failures[device] += 1
        if self._failures[device] >= self._max_failures:
            self.add(device, f"it failed {self._failures.pop(device)} times running: {reason}")

    def add(self, device: int, reason: str) -> None:
        rounds = 2 ** min(self._times[device], MAX_DOUBLINGS)
        self._times[device] += 1
        self._waits[device] = rounds, asyncio.get_running_loop().call_later(rounds * FIRST_WAIT, self.release, device)
        self.usable.discard(device)
        self._suspect.add(device)
        self.reasons[device] = self.last_reason = reason
        if reason not in self._told:
            self._told.append(reason)
            log.warning("device %d is set aside: %s", device + 1, reason)

    def release(self, *devices: int) -> None:
        for device in devices:
            self._waits.pop(device)[1].cancel()
            del self.reasons[device]
            self.usable.add(device)
        self._on_release()

    def next_round(self) -> None:
        self._waits = {device: (rounds - 1, timer) for device, (rounds, timer) in self._waits.items()}
        due = [device for device, (rounds, _) in self._waits.items() if not rounds]
        self.release(*(due if due or self.usable else self._waits))
