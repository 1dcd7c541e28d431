"""Removes the containers that are left when the process ends without closing its environments."""

import atexit
import os
import signal
import threading
from collections.abc import Callable

_removals: dict[Callable[[], None], int] = {}  # each with its process, since a forked child inherits them


def watch(remove: Callable[[], None]) -> None:
    """A program that handles or ignores these signals itself is left to do so."""
    _removals[remove] = os.getpid()
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _on_signal)


def forget(remove: Callable[[], None]) -> None:
    _removals.pop(remove, None)


def _left() -> list[Callable[[], None]]:
    return [remove for remove, process in _removals.copy().items() if process == os.getpid()]


def _on_signal(number: int, _: object) -> None:
    """All at once, because whoever sent the signal will not wait long. Then die of it, as the sender expects."""
    threads = [threading.Thread(target=remove) for remove in _left()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process does not die of a signal


@atexit.register
def _on_exit() -> None:
    for remove in _left():
        remove()
