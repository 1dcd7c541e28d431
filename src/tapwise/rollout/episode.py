"""The one episode loop."""

from collections.abc import Awaitable, Callable

from tapwise.core import EnvError, Episode, Observation, Reply, Step, StopReason, Task
from tapwise.core.seeds import derive_seed
from tapwise.core.types import Turn
from tapwise.envs import Env
from tapwise.envs.checker import checked_observation, checked_score
from tapwise.envs.settings import EnvSettings

Ask = Callable[[Turn], Awaitable[Reply | None]]


async def run_episode(env: Env, ask: Ask, task: Task, seed: int, budget: int, settings: EnvSettings) -> Episode:
    """However the agent stops, the checker scores the device. If the device fails, the episode has no reward."""
    steps: list[Step] = []
    goal = ""
    try:
        observation = checked_observation(env, await env.reset(task))
        goal, stop = observation.goal, None
        while stop is None:
            reply = await ask(
                Turn(observation, tuple(steps), derive_seed(seed, len(steps)), getattr(env, "expert", None))
            )
            if reply is None:
                stop = StopReason.PROMPT_TOO_LONG
                break
            steps.append(Step(observation, reply))
            observation = checked_observation(env, await env.step(reply))
            stop = _stop_reason(steps, observation, budget, settings)
        return Episode(goal, tuple(steps), checked_score(env, await env.score()), stop, task, settings.name)
    except EnvError as error:
        return Episode(goal, tuple(steps), None, StopReason.ENV_ERROR, task, settings.name, str(error))


def _stop_reason(steps: list[Step], now: Observation, budget: int, settings: EnvSettings) -> StopReason | None:
    action, limit = steps[-1].reply.action, settings.repeat_limit
    if action is None and settings.stop_on_invalid:
        return StopReason.INVALID_REPLY
    if action and action.name == "terminate":
        return StopReason.TERMINATED
    if now.done:
        return StopReason.ENV_DONE
    if 0 < limit <= len(steps) and all(
        step.reply.action == action and step.observation.screenshot == now.screenshot for step in steps[-limit:]
    ):
        return StopReason.REPEATED
    return StopReason.MAX_STEPS if len(steps) >= budget else None
