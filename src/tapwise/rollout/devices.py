"""Where a pool's environments live."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from tapwise.envs import Env
from tapwise.envs.base import BaseEnv, TreeNeed, close_env


class Devices(Protocol):
    """Numbered from 0. `LocalDevices` holds them in this process, and `cluster.fleet.Fleet` in Ray actors."""

    def preflight(self) -> None:
        """Refuse what can be seen to be wrong before any device is started."""

    async def open(self, device: int, tree_need: TreeNeed, policy: object) -> Env:
        """The environment for the device's next episode."""

    def discard(self, device: int) -> Coroutine[Any, Any, None]:
        """Forget its environment at once. The result closes it."""

    def worker_died(self, device: int) -> bool:
        """Whether the process that held it is gone, which is no fault of the device's."""

    def lost(self, device: int) -> bool:
        """Hear that it cannot be used where it is. Says whether its next try could be somewhere else."""

    async def close(self) -> None:
        """Called after every device has been discarded."""


class LocalDevices:
    """`envs` starts with the first environment, and grows as devices are used."""

    def __init__(self, envs: list[Env], make: Callable[[int], Env]) -> None:
        self._envs, self._make = envs, make
        self._discarded: set[int] = set()

    def preflight(self) -> None:
        if isinstance(self._envs[0], BaseEnv):
            self._envs[0].preflight()

    async def open(self, device: int, tree_need: TreeNeed, policy: object) -> Env:
        self._envs += [self._make(i) for i in range(len(self._envs), device + 1)]
        if device in self._discarded:
            self._envs[device] = self._make(device)
            self._discarded.remove(device)
        if isinstance(env := self._envs[device], BaseEnv):
            env.tree_need = tree_need
        return env

    def discard(self, device: int) -> Coroutine[Any, Any, None]:
        if device >= len(self._envs) or device in self._discarded:
            return close_env(None)
        self._discarded.add(device)
        return close_env(self._envs[device])

    def worker_died(self, device: int) -> bool:
        return False

    def lost(self, device: int) -> bool:
        return False

    async def close(self) -> None:
        """Nothing is shared."""
