"""What an environment must do."""

from collections.abc import Mapping
from typing import Protocol

from tapwise.core import Observation, Reply, Task


class Env(Protocol):
    """One device, running one episode at a time. Raise `EnvError` when the device fails.

    Two methods are optional: `expert(self) -> Reply`, the right next step with its reason, and `async close(self)`.
    The constructor should be cheap: open the device in the first `reset`.
    """

    def templates(self) -> Mapping[str, int]:
        """Each task template's name and step budget."""

    async def reset(self, task: Task) -> Observation:
        """Start an episode. The same task must give the same goal and start state."""

    async def step(self, reply: Reply) -> Observation:
        """Carry out `reply.action`. An invalid reply has none, and must leave the device alone."""

    async def score(self) -> float:
        """Judge the finished episode, from 0 to 1. Above 0.5 is a success."""
