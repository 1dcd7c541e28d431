"""A recipe's environment: that it has the tasks, and that its checker tells a solution from doing nothing."""

import asyncio
from collections.abc import Callable
from functools import partial

import httpx

from tapwise.core import Action, ConfigError, EnvError, Episode, Reply, StopReason, Task
from tapwise.core.seeds import Split
from tapwise.core.types import Turn
from tapwise.envs import Env
from tapwise.envs.adb.env import AdbEnv
from tapwise.envs.base import BaseEnv
from tapwise.envs.checker import trial_tasks
from tapwise.envs.settings import EnvSettings
from tapwise.rollout.episode import run_episode
from tapwise.rollout.patches import Patches
from tapwise.rollout.pool import Pool
from tapwise.training.doctor.findings import Result, attempt
from tapwise.training.recipe import Recipe

_IDLE_TASKS = 8
EPISODE_SECONDS = 600.0


def is_live(recipe: Recipe) -> bool:
    return recipe.eval.live or records(recipe) or "rl" in recipe.stages


def records(recipe: Recipe) -> bool:
    return recipe.eval.sop or recipe.data.demonstrations > 0


def check_tasks(recipe: Recipe, pool: Pool) -> Result:
    """It touches no device."""
    if not is_live(recipe):
        return Result("note", "the recipe plays no live episodes")
    if records(recipe) and not hasattr(pool.envs[0], "expert"):
        raise ConfigError(f"{recipe.env.name} has no expert() to record; set data.demonstrations=0 and eval.sop=false")
    counts: dict[Split, int] = {"train": len(pool.budgets)}
    if recipe.eval.live or recipe.eval.sop:
        counts |= {"test": recipe.eval.episodes, "validation": recipe.eval.validation_episodes}
    for split, count in counts.items():
        for task in pool.hooks.draw(list(pool.budgets), split, count, recipe.seed):
            if pool.hooks.judged(task.template) and not recipe.judge.models:
                raise ConfigError(f"{task.template} has no checker, so it needs a judge; set judge.models")
    return Result("ok", f"{recipe.env.name}, with {len(pool.budgets)} templates")


def check_androidworld_server(url: str) -> Result:
    def check() -> Result:
        reply = httpx.get(f"{url.rstrip('/')}/suite/task_list?max_index=-1", timeout=30, trust_env=False)
        return Result("ok", f"it lists {len(reply.raise_for_status().json()['task_list'])} tasks")

    return attempt(check, "start AndroidWorld's server; it listens only once its emulator is set up")


def self_test(settings: EnvSettings, needs_expert: bool, over_adb: bool) -> Result:
    """On the first device of `settings`."""
    seconds = 2 * (EPISODE_SECONDS + (settings.emulators.boot_timeout if settings.emulators else 0))

    async def bounded(pool: Pool) -> Result:
        try:
            async with asyncio.timeout(seconds):
                return await _compare(pool, needs_expert)
        except TimeoutError:
            raise EnvError(f"two episodes did not end within {seconds:g} s") from None

    def check() -> Result:
        with Pool(settings) as pool:
            return pool.runner.run(bounded(pool))

    # Containers are removed on a signal only if this thread started them. Other environments may block their loop.
    return attempt(check, "check env.options; if they are right, restart the device", None if over_adb else 2 * seconds)


async def _compare(pool: Pool, needs_expert: bool) -> Result:
    env = pool.envs[0]
    if isinstance(env, AdbEnv):
        await env.connect()
        if not env.device.is_emulator:
            return Result("note", "not run: the device is a physical phone")
    if not (hasattr(env, "self_test") or hasattr(env, "expert")):
        return await _idle_only(pool)
    if isinstance(env, BaseEnv):
        env.tree_need = "required"
    if is_benchmark := hasattr(env, "self_test"):
        task = env.self_test()[0]
    elif checked := [name for name in pool.budgets if not pool.hooks.judged(name)]:
        task = pool.hooks.draw(checked, "train", 1, "doctor")[0]
    else:
        return Result("note", "not run: no task has a checker")

    def solution() -> Callable[[Turn], Reply]:
        """A script is good for one episode."""
        script = env.self_test()[1] if hasattr(env, "self_test") else lambda _: env.expert()  # type: ignore[attr-defined]
        return lambda turn: script(turn.observation)

    # Doing nothing goes first, since a solution may stay on the device.
    idle = await _play(env, pool.settings, task, lambda: lambda _: Reply(Action("terminate")))
    try:
        solved = await _play(env, pool.settings, task, solution)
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


async def _idle_only(pool: Pool) -> Result:
    """With no solution to try, the set-up and the checks of the first tasks still have to work."""
    env, names = pool.envs[0], [name for name in pool.budgets if not pool.hooks.judged(name)][:_IDLE_TASKS]
    for name in names:
        (task,) = trial_tasks(env, name, 1)
        if (await _play(env, pool.settings, task, lambda: lambda _: Reply(Action("terminate")))).success:
            return Result("fail", f"{name}: doing nothing succeeds", "mend its check, or undo its solution in `setup`")
    return Result("note", f"doing nothing fails {len(names)} tasks, as it should; there is no scripted solution to try")


async def _play(env: Env, settings: EnvSettings, task: Task, start: Callable[[], Callable[[Turn], Reply]]) -> Episode:
    async def ask(script: Callable[[Turn], Reply], turn: Turn) -> Reply:
        return script(turn)

    budget = env.templates()[task.template]
    for _ in range(1 + settings.retries):
        episode = await run_episode(env, partial(ask, start()), task, 0, budget, settings, Patches(), None)
        if episode.stop != StopReason.ENV_ERROR:
            break
    if episode.reward is None:
        raise EnvError(episode.error)
    return episode
