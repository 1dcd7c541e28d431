"""The worker, as its parent sees it. Every method blocks."""

import json
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError, EnvError

_SCRIPT = Path(__file__).with_name("worker.py")
_GRACE = 2  # seconds for it to remove its files and stop itself


class Worker:
    """Any failure stops it, since the library's state is then unknown."""

    def __init__(self, python: str, timeout: float) -> None:
        self._timeout, self._asking = timeout, threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(prefix="tapwise-androidworld-", ignore_cleanup_errors=True)
        try:
            # -P keeps this folder, with its http.py, off the import path.
            self.process = subprocess.Popen(
                [python, "-P", _SCRIPT, self._scratch.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            self._scratch.cleanup()
            raise ConfigError(f"env.options.python: cannot run {python}: {error.strerror}") from None
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout

    @property
    def ready(self) -> bool:
        return self.process.poll() is None and not self._asking.locked()

    def ask(self, method: str, **arguments: Any) -> Any:
        with self._asking:
            try:
                self._requests.write(json.dumps([method, arguments]).encode() + b"\n")
                self._requests.flush()
                reply = json.loads(self._read_line())
            except TimeoutError:
                reply = {"error": f"no answer in {self._timeout:g} s (env.options.worker_timeout)"}
            except (OSError, ValueError):
                reply = {"error": f"it died, last saying {self._last_words()!r}"}
        if "error" in reply:
            self.stop()
            raise EnvError(f"the AndroidWorld worker failed in {method}: {reply['error']}")
        return reply["result"]

    def _read_line(self) -> bytes:
        line, deadline = b"", time.monotonic() + self._timeout
        while not line.endswith(b"\n"):
            poll = select.poll()  # select() cannot watch the descriptors of a run with hundreds of devices
            poll.register(self._replies, select.POLLIN)
            if not poll.poll(1000 * max(0, deadline - time.monotonic())):
                raise TimeoutError
            if not (chunk := os.read(self._replies.fileno(), 1 << 16)):
                raise BrokenPipeError
            line += chunk
        return line

    def _last_words(self) -> str:
        if self._log.closed:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        return self._log.read().decode(errors="replace").strip()

    def stop(self) -> None:
        if self._log.closed:
            return
        self._log.close()
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._replies.close()
        self._scratch.cleanup()
