"""Checks an environment against the protocol, with messages that point at the likely mistake."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, get_args

from tapwise.core import Action, ConfigError, Observation, Reply, Screenshot, Task
from tapwise.core.actions import is_number
from tapwise.core.seeds import SEEDS
from tapwise.core.types import reaches
from tapwise.core.uitree import read_nodes
from tapwise.envs.base import BaseEnv, StartCheck


def _require(condition: object, env: Any, problem: str) -> None:
    if not condition:
        raise ConfigError(f"{type(env).__name__}: {problem}")


def check_methods(env: Any) -> None:
    """The checks that touch no device."""
    for name in ("reset", "step", "score", *(["close"] if hasattr(env, "close") else [])):
        _require(inspect.iscoroutinefunction(getattr(env, name, None)), env, f"{name} must be an `async def` method")
    for name in ("templates", *(["expert"] if hasattr(env, "expert") else [])):
        method = getattr(env, name, None)
        _require(callable(method) and not inspect.iscoroutinefunction(method), env, f"{name} must be a plain method")
    templates = env.templates()
    fits = isinstance(templates, Mapping) and all(
        isinstance(k, str) and type(n) is int and n > 0 for k, n in templates.items()
    )
    _require(
        fits and templates, env, f"templates() must map at least one name to its step budget, not {templates!r:.80}"
    )
    threshold, check = threshold_of(env), start_check_of(env)
    fits = is_number(threshold) and 0 < threshold <= 1
    _require(fits, env, f"success_threshold must be above 0 and at most 1, not {threshold!r:.60}")
    _require(check in get_args(StartCheck), env, f"start_check must be replay, score or none, not {check!r:.60}")


def threshold_of(env: Any) -> float:
    return getattr(env, "success_threshold", 1.0)


def start_check_of(env: Any) -> StartCheck:
    return getattr(env, "start_check", "replay")


def checked_observation(env: Any, value: Any) -> Observation:
    _require(
        isinstance(value, Observation), env, f"reset and step must return an Observation, not {type(value).__name__}"
    )
    _require(isinstance(value.screenshot, Screenshot), env, "wrap the image or its bytes in tapwise.core.Screenshot")
    _require(isinstance(value.goal, str) and value.goal.strip(), env, "every observation must carry the goal")
    return value


def checked_score(env: Any, value: Any) -> float:
    fits = isinstance(value, bool) or (is_number(value) and 0 <= value <= 1)
    _require(
        fits, env, f"score() must return a number from 0 to 1, not {value!r:.60}; raise EnvError if the device failed"
    )
    return float(value)


async def check_env(env: Any, seeds: int = 2, templates: Iterable[str] | None = None) -> None:
    """Play the templates, by default all, on training seeds. Raises ConfigError at the first fault."""
    check_methods(env)
    budgets = env.templates()
    for template in templates or budgets:
        for task in trial_tasks(env, template, seeds):
            await _check_task(env, task, budgets[template])


def trial_tasks(env: Any, template: str, count: int) -> list[Task]:
    """Training instances or, for a template that has none, one of another split."""
    if not isinstance(env, BaseEnv):
        return [Task(template, seed) for seed in SEEDS["train"][:count]]
    with suppress(ConfigError):
        return env.draw([template], "train", count, "trial")
    with suppress(ConfigError):
        return env.draw([template], "validation", 1, "trial")
    return env.draw([template], "test", 1, "trial")


async def _check_task(env: Any, task: Task, budget: int) -> None:
    first = checked_observation(env, await env.reset(task))
    _require(not first.done, env, f"{task} is done before the first step")
    try:
        read_nodes(first.tree or "<hierarchy/>")
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{type(env).__name__}: {error}") from None
    for reply in (Reply(None, text="?", error="not an action"), Reply(Action("terminate"))):
        try:
            checked_observation(env, await env.step(reply))
        except AttributeError as error:
            raise ConfigError(
                f"{type(env).__name__}: step failed ({error}); an invalid reply's action is None"
            ) from error
    if isinstance(env, BaseEnv) and env.judged(task.template):
        return
    score = checked_score(env, await env.score())
    _require(not reaches(score, threshold_of(env)), env, f"{task} succeeds when the agent does nothing")

    observation = checked_observation(env, await env.reset(task))
    _require(observation.goal == first.goal, env, f"{task} gave two different goals; draw everything from task.seed")
    if not hasattr(env, "expert"):
        return
    for _ in range(budget):
        reply = env.expert()
        _require(isinstance(reply, Reply) and reply.action, env, "expert() must return a Reply with an action")
        if checked_observation(env, await env.step(reply)).done or reply.action.name == "terminate":
            break
    score = checked_score(env, await env.score())
    problem = (
        f"the expert fails {task} in its {budget} steps: it scores {score:g}, and success is {threshold_of(env):g}"
    )
    _require(reaches(score, threshold_of(env)), env, problem)
