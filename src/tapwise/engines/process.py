"""A server that tapwise launches on this machine."""

import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from tapwise.core import ConfigError, ServerError
from tapwise.engines import keeper
from tapwise.engines.api import Api, Launch
from tapwise.engines.settings import TOKEN_ENV, RolloutSettings

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_TORCHRUN = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_STOP_SECONDS, _TAIL_BYTES, _TAIL_LINES = 30, 4000, 12


def program(settings: RolloutSettings) -> list[str]:
    usual = [sys.executable, "-m", "tapwise"] if settings.launch == "tapwise" else [settings.engine]
    name, *rest = settings.command or [*usual, "serve"]
    if not (found := shutil.which(Path(name).expanduser())):
        raise ConfigError(
            f"cannot find the program {name}. Install {settings.engine} in an environment of its own and set "
            f'rollout.command = ["THAT/bin/{settings.engine}", "serve"], or name running servers in rollout.urls. '
            'With no GPU, set rollout.launch = "tapwise"'
        )
    return [found, *rest]


def _own_arguments(launch: Launch) -> list[str]:
    limits = ["--max-prompt-tokens", str(launch.context), "--max-reply-tokens", str(launch.context)]
    return [str(launch.folder), "--allow-reload", "--device", launch.device, *limits]


def _api_key(settings: RolloutSettings) -> str | None:
    """One on the command line outranks the server's variable, so requests must carry it."""
    words = [part for word in (*settings.command, *settings.args) for part in word.split("=", word.startswith("--"))]
    return next((value for flag, value in pairwise(words) if flag in ("--api-key", "--api_key")), None)


class Process:
    """`start` and `stop` block, and may be called from any thread."""

    def __init__(self, settings: RolloutSettings, api: Api, launch: Launch, index: int, logs: Path) -> None:
        self.name, self.token = f"{api.name} replica {index}", _api_key(settings) or secrets.token_urlsafe(32)
        self._log = logs / f"{api.name}-{index}.log"
        command, own = program(settings), settings.launch == "tapwise"
        self._command, self._args = command + (_own_arguments if own else api.arguments)(launch), settings.args
        # Under torchrun, the server's own workers must not take themselves for the learner's ranks.
        self._env = {k: v for k, v in os.environ.items() if k not in _TORCHRUN and not k.startswith("TORCHELASTIC_")}
        self._env |= api.environment(self.token) | {TOKEN_ENV: self.token, "PYTHONUNBUFFERED": "1"}
        # Both engines call compilers and other programs that are installed beside them.
        self._env["PATH"] = os.pathsep.join([str(Path(command[0]).parent), *os.get_exec_path()])
        if gpus := settings.gpus[index * launch.gpus : (index + 1) * launch.gpus]:
            self._env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        self._keeper: subprocess.Popen[bytes] | None = None
        self._server: psutil.Process | None = None
        self._lock, self._closed = threading.Lock(), False

    def start(self) -> str:
        """Returns the URL that it will answer at."""
        with self._lock:
            if self._closed:
                raise ServerError(f"{self.name} is closed")
            with socket.create_server((_HOST, 0)) as free:
                port = free.getsockname()[1]
            command = [*self._command, "--host", _HOST, "--port", str(port), *self._args]
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("ab") as file:
                self._keeper = subprocess.Popen(
                    [sys.executable, "-m", keeper.__name__, TOKEN_ENV, *command],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    env=self._env,
                    start_new_session=True,  # Ctrl-C is for the driver, which then stops its servers
                )
            assert self._keeper.stdout
            url, self._server = f"http://{_HOST}:{port}", None
            with self._keeper.stdout as told, suppress(ValueError, psutil.Error):  # it may have ended already
                self._server = psutil.Process(int(told.readline()))
                log.info("%s: pid %d, at %s, logging to %s", self.name, self._server.pid, url, self._log)
            return url

    @property
    def running(self) -> bool:
        return (process := self._keeper) is not None and process.poll() is None

    def last_words(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        return "\n  ".join([f"The end of {self._log}:", *lines])

    def stop(self, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            if not (process := self._keeper):
                return
            assert process.stdin
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            if process.returncode != 0 and self._server:  # the keeper itself was frozen or killed
                keeper.end(self._server.pid, {self._server})
            process.kill()
            process.wait()
            self._keeper = None
