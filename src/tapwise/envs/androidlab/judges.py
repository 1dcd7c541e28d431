"""Has a checkout's own judges score a trace, in a subprocess that holds no key and reaches no network."""

import asyncio
import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tapwise.core import ConfigError, ServerError
from tapwise.envs.androidlab.answers import AnswerJudge
from tapwise.envs.androidlab.checkout import Checkout, LabTask

_INHERITED = ("PATH", "HOME", "LD_LIBRARY_PATH", "OMP_NUM_THREADS")
_LONGEST_LINE = 1 << 24
_NAME_A_SERVER = (
    "name an OpenAI-compatible server for it: --set env.options.answer_judge.url=URL "
    "--set env.options.answer_judge.model=NAME, and env.options.answer_judge.api_key_env if it takes a key"
)


def _last_words(log: bytes) -> str:
    return " ".join(log.decode(errors="replace").strip().splitlines()[-1:])[:300]


class Judges:
    def __init__(self, checkout: Checkout, python: str, answers: AnswerJudge | None, timeout: float) -> None:
        if not (found := shutil.which(Path(python).expanduser())):
            raise ConfigError(
                f"env.options.python: {python} is not a program; name the Python that runs {checkout.root}"
            )
        self._checkout, self._answers, self._timeout = checkout, answers, timeout
        self._command = [
            str(Path(found).absolute()),
            "-I",
            "-B",
            "-X",
            "utf8",
            str(Path(__file__).with_name("worker.py")),
        ]
        self._environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}

    def _request(self, **fields: Any) -> bytes:
        evaluation = f"{self._checkout.kind.package}.evaluation".lstrip(".")
        return json.dumps({"evaluation": evaluation, **fields}).encode() + b"\n"

    @cached_property
    def asks_a_model(self) -> dict[str, bool]:
        """For each task that has a judge."""
        root, python = self._checkout.root, self._command[0]
        request = self._request(configs=sorted({str(task.config) for task in self._checkout.tasks.values()}))
        try:
            done = subprocess.run(
                self._command,
                input=request,
                capture_output=True,
                cwd=root,
                env=self._environment,
                timeout=self._timeout,
            )
            return json.loads(done.stdout)["result"]
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = getattr(error, "strerror", f"it took over {self._timeout:g} s")
        except ValueError:
            problem = _last_words(done.stderr)
        raise ConfigError(
            f"{python} cannot load the judges of {root}: {problem}\n"
            f"Install {root / 'requirements.txt'} in a new environment, and name its Python in env.options.python"
        )

    def check(self, names: Sequence[str]) -> None:
        """Refuse tasks that could be played but not scored."""
        if missing := [name for name in names if name not in self.asks_a_model]:
            raise ConfigError(f"{self._checkout.root} has no judge for {', '.join(missing)}")
        if asking := [name for name in names if self.asks_a_model[name]]:
            if self._answers is None:
                raise ConfigError(
                    f"a language model judges the answer in {len(asking)} of these tasks, such as {asking[0]}; "
                    f"{_NAME_A_SERVER}"
                )
            self._answers.probe()

    async def judge(self, task: LabTask, trace: Path) -> dict[str, Any]:
        """`trace` must be alone in its parent folder, where the judges leave their own files."""
        with TemporaryFile() as log:
            process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._checkout.root,
                env=self._environment,
                limit=_LONGEST_LINE,
            )
            try:
                request = self._request(config=str(task.config), name=task.name, trace=str(trace))
                return await self._converse(process, request, task.name)
            except TimeoutError:
                raise ServerError(f"the judge of {task.name} took over {self._timeout:g} s") from None
            except (ValueError, ConnectionError):
                log.seek(0)
                raise ServerError(f"the judge of {task.name} failed: {_last_words(log.read())}") from None
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()

    async def _converse(self, process: asyncio.subprocess.Process, line: bytes, name: str) -> dict[str, Any]:
        """The judges count a failed call and a reply with no verdict as a wrong answer. Here both lose the episode."""
        assert process.stdin and process.stdout
        reply = None
        while True:
            process.stdin.write(line)
            message = json.loads(await asyncio.wait_for(process.stdout.readline(), self._timeout))
            if "result" in message:
                break
            if self._answers is None:
                raise ConfigError(f"a language model judges the answer in {name}; {_NAME_A_SERVER}")
            reply = await self._answers.ask(message["ask"])
            line = json.dumps(reply).encode() + b"\n"
        if reply is not None and "True" not in reply and "False" not in reply:
            raise ServerError(f"the answer judge said neither True nor False for {name}: {reply!r:.100}")
        return message["result"]
