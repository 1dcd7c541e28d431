"""An environment that lives in an actor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tapwise.cluster.actor import Seen
from tapwise.cluster.worker import Worker
from tapwise.core import Observation, Reply, Task
from tapwise.envs.base import TreeNeed


@dataclass
class RemoteEnv:
    """One episode's view of a device. The actor checks what the environment returns."""

    worker: Worker
    key: int
    device: int
    tree_need: TreeNeed
    budgets: Mapping[str, int]
    has_hooks: bool
    asked_expert: set[int]  # shared: holds the id of a policy that wants the expert's reply with each observation
    policy: int
    passwords: Sequence[str] = ()
    _seen: Seen = field(init=False)

    def templates(self) -> Mapping[str, int]:
        return self.budgets

    async def reset(self, task: Task) -> Observation:
        self._seen = await self.worker.call("reset", self.key, self.device, self.tree_need, task, self._wants_expert)
        return self._seen.observation

    async def step(self, reply: Reply) -> Observation:
        """A generation holds its prompt's screenshots, which must not travel back."""
        if reply.action and reply.action.name == "type":  # until the actor says otherwise, since the call may fail
            self.passwords = [*self.passwords, reply.action.text or ""]
        seen = await self.worker.call("step", self.key, replace(reply, generation=None), self._wants_expert)
        if not seen.changed:
            seen = replace(seen, observation=replace(seen.observation, screenshot=self._seen.observation.screenshot))
        self._seen, self.passwords = seen, seen.passwords
        return self._seen.observation

    async def score(self) -> float:
        return await self.worker.call("score", self.key)

    async def details(self) -> dict[str, Any]:
        return await self.worker.call("details", self.key) if self.has_hooks else {}

    @property
    def _wants_expert(self) -> bool:
        return self.policy in self.asked_expert


class RemoteEnvWithExpert(RemoteEnv):
    def expert(self) -> Reply:
        """A policy cannot await it. So its first call blocks, and from then on the reply comes unasked."""
        if (reply := self._seen.expert) is None:
            self.asked_expert.clear()
            self.asked_expert.add(self.policy)
            reply = self.worker.call_now("expert", self.key)
        if isinstance(reply, Exception):
            raise reply
        return reply
