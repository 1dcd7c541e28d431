"""What an environment must do."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Protocol

from tapwise.core import Observation, Reply, Task
from tapwise.core.seeds import Split, draw_tasks

DEFAULT_EPISODES = 120
TreeNeed = Literal["none", "optional", "required"]
# How a task that starts solved is found: by playing it again with no action (the default), by calling `score` before
# the first step too, or not at all.
StartCheck = Literal["replay", "score", "none"]


class Env(Protocol):
    """One device, running one episode at a time. Raise `EnvError` when the device fails.

    Two methods are optional: `expert(self) -> Reply`, the right next step with its reason, and `async close(self)`.
    So are two attributes: `success_threshold`, the lowest score that is a success, and `start_check`, a `StartCheck`.
    The constructor should be cheap: open the device in the first `reset`.
    """

    def templates(self) -> Mapping[str, int]:
        """Each task template's name and step budget."""

    async def reset(self, task: Task) -> Observation:
        """Start an episode. The same task must give the same goal and start state."""

    async def step(self, reply: Reply) -> Observation:
        """Carry out `reply.action`. An invalid reply has none, and must leave the device alone."""

    async def score(self) -> float:
        """Judge the finished episode, from 0 to 1. Only 1 is a success, unless `success_threshold` is lower."""


def whole_passes(at_least: int, templates: int) -> int:
    """The fewest episodes that play every template equally often."""
    return -(-at_least // templates) * templates


async def close_env(env: object) -> None:
    if hasattr(env, "close"):
        await env.close()


class BaseEnv:
    """Further hooks, for real devices and benchmarks. Called on subclasses only, so users' names cannot clash."""

    tree_need: TreeNeed = "optional"  # set before each episode. Only `required` makes a failed dump a device error
    goal_identifies = False  # whether an episode with an evaluation instance's goal counts as that instance
    instant = False  # whether it answers at once, so that a batch can wait for every device, and so repeats
    physical = False  # whether it may be someone's phone. Then what is recorded is private, with `passwords` masked

    def apps_of(self, templates: Sequence[str], split: Split) -> dict[str, str]:
        """Those that have instances in the split, each with its app: by default, what comes before its first dot."""
        return {name: name.partition(".")[0] for name in templates}

    def draw(self, templates: Sequence[str], split: Split, count: int | None, *key: int | str) -> list[Task]:
        """Instances of a split, from the chosen templates. With no count: whole passes, or a benchmark's own list."""
        return draw_tasks(templates, split, count or whole_passes(DEFAULT_EPISODES, len(templates)), *key)

    def judged(self, template: str) -> bool:
        """Whether it has no checker, so that the VLM judge scores it and `score` is not called."""
        return False

    def preflight(self) -> None:
        """Refuse what can be seen to be wrong before any device is started."""

    def evaluation_goals(self) -> Collection[str] | None:
        """Goals that training data must not have. None if they are known only once a device shows them."""
        return None

    def fingerprint(self) -> str | None:
        """Of the user's files that define its tasks, so that an evaluation does not resume across an edit."""
        return None

    def details(self) -> dict[str, Any]:
        """JSON to store with the episode that was just scored. Results are broken down by `app` and `difficulty`."""
        return {}

    def report(self, outcomes: Sequence[tuple[bool, Mapping[str, Any]]]) -> dict[str, Any]:
        """A benchmark's own figures, from each scored episode's success and details. It touches no device."""
        return {}
