"""Reads the tasks of a checkout of AndroidLab, or of MobileRL's copy of it. None of its code runs here."""

import hashlib
import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import ConfigDict, Field, field_validator

from tapwise.core import ConfigError
from tapwise.core.settings import Settings

LEAD_IN = "You should use {app} to complete the following task: "
_HUMAN_STEPS = "evaluation/tasks/human_ground_turth/ground_truth_length.json"
_JUDGE_SOURCE = (
    "evaluation/config/*.yaml",
    "evaluation/tasks/**/*.py",
    "evaluation/task.py",
    "evaluation/definition.py",
    "evaluation/utils.py",
    "utils_mobile/*.py",
    _HUMAN_STEPS,
)
_PACKAGES = {"Cantook": "com.aldiko.android"}  # its YAML has the app's name where the package belongs


class Kind(NamedTuple):
    """How a project runs the benchmark."""

    name: str
    package: str  # the Python package that holds `evaluation`, if any
    budget: int
    enter_after_typing: bool


_KINDS = Kind("mobilerl", "android_lab", 50, False), Kind("androidlab", "", 25, True)


@dataclass(frozen=True)
class LabTask:
    name: str
    app: str
    package: str
    text: str
    config: Path | None = None  # the YAML of a benchmark task; a training goal has none
    query: str | None = None  # an `adb shell` line, whose output its judge reads at every step
    human_steps: int | None = None

    @property
    def instruction(self) -> str:
        return LEAD_IN.format(app=self.app) + self.text


class _Table(Settings):
    """AndroidLab's files have keys that only its own code reads."""

    model_config = ConfigDict(str_strip_whitespace=True)

    @classmethod
    def known(cls, values: object) -> object:
        return {k: v for k, v in values.items() if k in cls.model_fields} if isinstance(values, dict) else values


class _Entry(_Table):
    task_id: str = Field(pattern=r"^[A-Za-z0-9]+_[0-9]+$")  # generate_result.py reads it from the trace's folder name
    task: str = Field(min_length=1)
    adb_query: str | None = None

    @field_validator("adb_query")
    @classmethod
    def _shell_line(cls, query: str | None) -> str | None:
        if query is not None and shlex.split(query)[:2] != ["adb", "shell"]:
            raise ValueError("must start with `adb shell`")
        return query


class _App(_Table):
    APP: str = Field(min_length=1)
    package: str = Field(pattern=r"^[A-Za-z][\w.]*$")
    tasks: list[object]


class Checkout:
    def __init__(self, path: str | Path) -> None:
        given = Path(path).expanduser().resolve()
        root = given.parent if (given / "evaluation/generate_result.py").exists() else given  # MobileRL's inner folder
        kind = next((kind for kind in _KINDS if (root / kind.package / _HUMAN_STEPS).is_file()), None)
        if kind is None:
            raise ConfigError(
                f"{path} is not a checkout of github.com/THUDM/Android-Lab or github.com/THUDM/MobileRL: "
                f"it has no {_HUMAN_STEPS}"
            )
        self.root, self.kind, self._source = root, kind, root / kind.package
        self.tasks = self._read_tasks()
        self.packages = {task.app: task.package for task in self.tasks.values()}

    def _read_tasks(self) -> dict[str, LabTask]:
        path, tasks = self._source / _HUMAN_STEPS, dict[str, LabTask]()
        try:
            steps = {name: int(count) for name, count in json.loads(path.read_bytes()).items()}
            for path in sorted(self._source.glob("evaluation/config/*.yaml")):
                app = _App.parse(_App.known(yaml.safe_load(path.read_bytes())), str(path))
                package = _PACKAGES.get(app.package, app.package)
                for number, table in enumerate(app.tasks, 1):
                    entry = _Entry.parse(_Entry.known(table), f"{path}: task {number}")
                    if (name := entry.task_id) in tasks:
                        raise ConfigError(f"{path}: {name} is in {tasks[name].config} too")
                    tasks[name] = LabTask(name, app.APP, package, entry.task, path, entry.adb_query, steps.get(name))
        except (OSError, ValueError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
            raise ConfigError(f"cannot read {path}: {' '.join(str(error).split())}") from None
        if not tasks:
            raise ConfigError(f"{self._source / 'evaluation/config'} holds no tasks")
        return tasks

    @cached_property
    def judges(self) -> dict[str, str]:
        """Which set of judges this is. Git's choice of line endings does not change the digest."""
        digest = hashlib.sha256()
        for path in sorted(path for pattern in _JUDGE_SOURCE for path in self._source.glob(pattern)):
            digest.update(path.relative_to(self._source).as_posix().encode() + b"\0")
            digest.update(path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
        return {"kind": self.kind.name, "digest": digest.hexdigest()[:16]}
