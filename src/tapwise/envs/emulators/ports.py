"""Gives each emulator four ports: its console, adb, gRPC, and one that this process binds to hold the other three.

The kernel frees that one however the process ends, so it also tells whether a container's owner is alive.
"""

import socket
from collections.abc import Collection

from tapwise.core import ConfigError

LOOPBACK = "127.0.0.1"
_HOLD = 3


def _bind(port: int, reuse: bool = False) -> socket.socket | None:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
    try:
        bound.bind((LOOPBACK, port))
    except OSError:
        bound.close()
        return None
    return bound


def _free(port: int) -> bool:
    """The closed connections of an earlier emulator do not count."""
    if bound := _bind(port, reuse=True):
        bound.close()
    return bound is not None


def reserve(first: int, taken: Collection[int]) -> tuple[int, socket.socket]:
    """A console port, and the socket that keeps its block ours until it is closed."""
    for port in range(first, 65536 - _HOLD, _HOLD + 1):
        if port not in taken and (hold := _bind(port + _HOLD)):
            if all(map(_free, range(port, port + _HOLD))):
                return port, hold
            hold.close()
    raise ConfigError(f"no four ports in a row are free from {first} up; lower env.emulators.first_port")


def is_held(port: int) -> bool:
    return not _free(port + _HOLD)
