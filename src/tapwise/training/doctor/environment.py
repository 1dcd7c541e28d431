"""A recipe's environment: that it has the tasks, and that its checker tells a solution from doing nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import httpx

from tapwise.core import ConfigError, EnvError, Episode, Reply, Task
from tapwise.core.types import Turn
from tapwise.envs.adb.env import AdbEnv
from tapwise.envs.base import TreeNeed
from tapwise.envs.checker import trial_tasks
from tapwise.envs.settings import EnvSettings
from tapwise.policies.base import Policy
from tapwise.policies.scripted import SCRIPTS
from tapwise.rollout.pool import Pool
from tapwise.training.doctor.findings import Result, attempt
from tapwise.training.recipe import Recipe
from tapwise.training.scoring import scored_tasks

_IDLE_TASKS = 8
EPISODE_SECONDS = 600.0


def records(recipe: Recipe) -> bool:
    return recipe.eval.sop or recipe.data.demonstrations > 0


def check_tasks(recipe: Recipe, pool: Pool) -> Result:
    """It touches no device."""
    if not recipe.plays:
        return Result("note", "the recipe plays no live episodes")
    if records(recipe) and not hasattr(pool.envs[0], "expert"):
        raise ConfigError(f"{recipe.env.name} has no expert() to record; set data.demonstrations=0 and eval.sop=false")
    pool.draw("train", len(pool.budgets), recipe.seed)
    if recipe.eval.live or recipe.eval.sop:
        scored_tasks(recipe, pool, "test")
        scored_tasks(recipe, pool, "validation")
    return Result("ok", f"{recipe.env.name}, with {len(pool.budgets)} templates")


def check_androidworld_server(url: str) -> Result:
    def check() -> Result:
        reply = httpx.get(f"{url.rstrip('/')}/suite/task_list?max_index=-1", timeout=30, trust_env=False)
        return Result("ok", f"it lists {len(reply.raise_for_status().json()['task_list'])} tasks")

    return attempt(check, "start AndroidWorld's server; it listens only once its emulator is set up")


def self_test(settings: EnvSettings, needs_expert: bool, over_adb: bool) -> Result:
    """On the first device of `settings`."""

    def check() -> Result:
        with Pool(settings) as pool:
            return _compare(pool, needs_expert)

    # Containers are removed on a signal only if this thread started them. Other environments may block their loop.
    seconds = None if over_adb else 4 * _seconds(settings)
    return attempt(check, "check env.options; if they are right, restart the device", seconds)


def _compare(pool: Pool, needs_expert: bool) -> Result:
    env = pool.envs[0]
    if isinstance(env, AdbEnv):
        _bounded(pool, env.connect())
        if not env.device.is_emulator:
            return Result("note", "not run: the device is a physical phone")
    if not (hasattr(env, "self_test") or hasattr(env, "expert")):
        return _idle_only(pool)
    if is_benchmark := hasattr(env, "self_test"):
        task = env.self_test()[0]
    elif checked := [name for name in pool.budgets if not pool.hooks.judged(name)]:
        task = pool.hooks.draw(checked, "train", 1, "doctor")[0]
    else:
        return Result("note", "not run: no task has a checker")

    def solution() -> Callable[[Turn], Reply]:
        if not hasattr(present := pool.envs[0], "self_test"):  # the pool replaces an environment that hangs
            return SCRIPTS["expert"]
        script = present.self_test()[1]
        return lambda turn: script(turn.observation)

    # Doing nothing goes first, since a solution may stay on the device.
    idle = _play(pool, task, _Script(lambda: SCRIPTS["noop"], "required"))
    try:
        solved = _play(pool, task, _Script(solution, "required"))
    except ConfigError as error:  # an environment may have an expert for only some of its templates
        if is_benchmark or needs_expert:
            raise
        return Result("note", f"not run: {error}")
    who = "the scripted solution" if is_benchmark else "the expert"
    detail = f"{task.template}: doing nothing scores {idle.reward:g}, and {who} {solved.reward:g}"
    if idle.reward if is_benchmark else idle.success:
        fix = "restore the device's snapshot, since an earlier solution may be left on it; otherwise mend the checker"
        return Result("fail", detail, fix)
    if not (solved.reward == 1 if is_benchmark else solved.success):
        last = solved.steps[-1].reply
        detail += f"; it ended at step {len(solved.steps)} ({last.thought or solved.stop})"
        fix = "check that the apps are set up and in English, and that the checker can read the device after a UI dump"
        return Result("fail", detail, fix if is_benchmark else "mend expert() or score(); see `tapwise check-env`")
    return Result("ok", detail)


def _idle_only(pool: Pool) -> Result:
    """With no solution to try, the set-up and the checks of the first tasks still have to work."""
    env, names = pool.envs[0], [name for name in pool.budgets if not pool.hooks.judged(name)][:_IDLE_TASKS]
    for name in names:
        (task,) = trial_tasks(env, name, 1)
        if _play(pool, task, _Script(lambda: SCRIPTS["noop"], "optional")).success:
            return Result("fail", f"{name}: doing nothing succeeds", "mend its check, or undo its solution in `setup`")
    return Result("note", f"doing nothing fails {len(names)} tasks, as it should; there is no scripted solution to try")


class _Script:
    """A policy that plays a script. One is good for one attempt, so `start` makes each."""

    batched = False

    def __init__(self, start: Callable[[], Callable[[Turn], Reply]], tree_need: TreeNeed) -> None:
        self._start, self.tree_need = start, tree_need

    async def act(self, turns: Sequence[Turn]) -> list[Reply]:
        if not turns[0].history:
            self._script = self._start()
        return [self._script(turn) for turn in turns]

    def describe(self) -> dict[str, Any]:
        return {}


def _seconds(settings: EnvSettings) -> float:
    return EPISODE_SECONDS + (settings.emulators.boot_timeout if settings.emulators else 0)


def _bounded(pool: Pool, work: Awaitable[object]) -> None:
    try:
        pool.runner.run(asyncio.wait_for(work, seconds := _seconds(pool.settings)))
    except TimeoutError:
        raise EnvError(f"an episode did not end within {seconds:g} s") from None


def _play(pool: Pool, task: Task, policy: Policy) -> Episode:
    """With the task's full budget, whichever templates the recipe has chosen."""
    pool.budgets[task.template] = pool.envs[0].templates()[task.template]
    started = pool.start(policy, [(task, 0)])
    _bounded(pool, started.over.wait())
    if started.lost:
        raise EnvError(started.lost[0][1])
    return pool.finish(started)[0]
