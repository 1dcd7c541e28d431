"""Users' own tasks, on their own devices."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError, EnvError, Task
from tapwise.core.seeds import SEEDS, Split, derive_seed
from tapwise.envs.adb.apps import find_package
from tapwise.envs.adb.device import retried
from tapwise.envs.adb.env import BOOT_TIMEOUT, QUIET, SETTLE, AdbEnv
from tapwise.envs.adb.server import TIMEOUT
from tapwise.envs.adb.task_file import read_tasks
from tapwise.envs.base import DEFAULT_EPISODES


class TaskFileEnv(AdbEnv):
    start_check = "score"  # a check only reads, and a real phone may keep what an earlier episode did

    def __init__(
        self,
        tasks: str | Path | None = None,
        address: str | None = None,
        physical: bool = False,
        settle: float = SETTLE,
        quiet: float = QUIET,
        apps: Mapping[str, str] | None = None,
        boot_timeout: float = BOOT_TIMEOUT,
        timeout: float = TIMEOUT,
    ) -> None:
        super().__init__(address, physical, settle, quiet, apps, boot_timeout, timeout)
        if not isinstance(tasks, str | Path):
            raise ConfigError("the adb environment needs a TOML file of tasks: set env.options.tasks=FILE")
        self._path = Path(tasks).expanduser()
        file = read_tasks(self._path)
        self._tasks, self.apps = file.tasks, file.apps | self.apps

    def templates(self) -> dict[str, int]:
        return {name: spec.max_steps for name, spec in self._tasks.items()}

    def fingerprint(self) -> str:
        return f"{derive_seed(repr(self._tasks)):x}"

    def evaluation_goals(self) -> set[str]:
        splits = [spec.instances for spec in self._tasks.values()]
        scored = {one.goal for own in splits for one in own["test"] + own["validation"]}
        return scored - {one.goal for own in splits for one in own["train"]}

    def judged(self, template: str) -> bool:
        return self._tasks[template].judge

    def apps_of(self, templates: Sequence[str], split: Split) -> dict[str, str]:
        return {name: self._tasks[name].app or name for name in templates if self._tasks[name].instances[split]}

    def draw(self, templates: Sequence[str], split: Split, count: int | None, *key: int | str) -> list[Task]:
        """A task's seeds run on one by one, so that it repeats no instance until it has used them all."""
        sizes = {name: len(self._tasks[name].instances[split]) for name in self.apps_of(templates, split)}
        if not sizes:
            raise ConfigError(
                f"{self._path} has no instance in the {split} split. Give a task parameters with at least 3 "
                f'combinations, or `split = "{split}"`, or `split = "all"` to train and test on the same ones'
            )
        names, seeds = list(sizes), SEEDS[split]
        start = seeds[derive_seed(split, *key) % (len(seeds) // 2)]
        if count is None:
            return [Task(name, start + i) for name in names for i in range(min(sizes[name], DEFAULT_EPISODES))]
        return [Task(names[i % len(names)], start + i // len(names)) for i in range(count)]

    async def set_up(self, task: Task) -> str:
        self._spec = self._tasks[task.template]
        instances = next(self._spec.instances[split] for split in SEEDS if task.seed in SEEDS[split])
        self._number = task.seed % len(instances)
        self._instance = instances[self._number]
        await self.call(self._prepare)
        return self._instance.goal

    def _prepare(self) -> None:
        device, app = self.device, self._spec.app
        package = app and find_package(app, device.packages(), self.apps)
        if app and not package:
            raise EnvError(f"{device.serial} has no app {app!r}; install it, or name its package in {self._path}")
        device.keyboard.press("WAKEUP")
        device.keyboard.press("HOME")
        if package:
            device.shell(["am", "force-stop", package])
        for line in self._instance.setup:
            device.shell_line(line, check=True)
        if package and not device.launch(package):
            raise EnvError(f"{device.serial} did not start {package}; leave `app` out and start it in `setup`")

    async def score(self) -> float:
        line = self._instance.check.strip()
        result = await self.call(retried, lambda: self.device.run(line))
        # 1 is how grep, test and cat say no, and grep gives 2 for a file that the agent never made.
        # Anything else is a missing command or service, or a crash.
        said = result.output.decode(errors="replace").strip()
        if result.returncode > 1 and not (result.returncode == 2 and "No such file" in said):
            raise EnvError(
                f"{self.device.serial}: the check {line!r:.200} exited with {result.returncode}: {said!r:.300}"
            )
        return float(result.stdout.decode(errors="replace").strip() == self._instance.expect)

    def details(self) -> dict[str, Any]:
        return {"instance": self._number} | ({"app": self._spec.app} if self._spec.app else {})
