"""Recorded episodes as an environment."""

from collections.abc import Sequence
from dataclasses import replace

from tapwise.core import Action, Episode, Observation, Reply, Step, Task
from tapwise.core.types import Comparison
from tapwise.data.match import Rule, judge

TEMPLATE = "recorded"


class ReplayEnv:
    """Shows the recorded screenshots in order, whatever the agent does. A task's seed is its episode's index."""

    def __init__(self, episodes: Sequence[Episode], rule: Rule, instructed: bool = False) -> None:
        self._episodes, self._rule, self._instructed = episodes, rule, instructed

    def templates(self) -> dict[str, int]:
        return {TEMPLATE: max(len(episode.steps) for episode in self._episodes)}

    async def reset(self, task: Task) -> Observation:
        self._steps = self._episodes[task.seed].steps
        self._comparisons: list[Comparison] = []
        return self._observe()

    async def step(self, reply: Reply) -> Observation:
        recorded, action = self._current, reply.action
        if reply.final and recorded.reply.action and recorded.reply.action.name == "terminate":
            action = Action("terminate")  # it signed off in its own words
        self._comparisons.append(Comparison(recorded, judge(action, recorded, self._rule)))
        return self._observe()

    async def score(self) -> float:
        return float(sum(c.verdict.exact_match for c in self._comparisons) == len(self._steps))

    def compare(self) -> Comparison:
        """The verdict on the last reply."""
        return self._comparisons[-1]

    def expert(self) -> Reply:
        return self._current.reply

    @property
    def _current(self) -> Step:
        return self._steps[min(len(self._comparisons), len(self._steps) - 1)]

    def _observe(self) -> Observation:
        step, done = self._current, len(self._comparisons) == len(self._steps)
        return replace(step.observation, done=done, instruction=step.labels.instruction if self._instructed else "")
