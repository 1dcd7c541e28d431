"""Groups from recorded episodes: UI-S1's semi-online rollouts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tapwise.algorithms import own
from tapwise.algorithms.credit import Rollout, Trajectory
from tapwise.algorithms.uis1 import step_reward
from tapwise.core import Episode, Reply, ServerError, Step, StopReason
from tapwise.core.seeds import derive_seed
from tapwise.policies import load_policy
from tapwise.rollout.patches import Patches
from tapwise.rollout.replay import replay, replayable
from tapwise.training.rl import Group
from tapwise.training.sft import Epochs
from tapwise.training.stage import Context

log = logging.getLogger(__name__)


class SemiOnline:
    name = "semi-online"

    def __init__(self, context: Context) -> None:
        self._context, recipe = context, context.recipe
        self.settings = s = recipe.semi_online
        examples = {example.episode.source: example for example in context.examples_for(self.name)}.values()
        self._recorded = [replayable(example.episode) for example in examples]
        self._epochs = Epochs([example.weight for example in examples], derive_seed(recipe.seed, self.name))
        self._drawn = 0
        teacher = load_policy(s.teacher, 0, recipe.model.device, recipe.teacher) if s.has_teacher else None
        offline = s.algorithm == "offline"
        patches = Patches(kind="off-policy", always=True) if offline else Patches(s.patches, s.patch, teacher)
        self._patches = replace(patches, excuse_harmful=not s.released)
        if not offline and s.patches and s.patch != "thought-free" and not self._shows_thoughts():
            log.warning("semi-online: this dialect shows no past thoughts, so a patch's thought changes nothing")

    def _shows_thoughts(self) -> bool:
        first, dialect = self._recorded[0].steps[0], self._context.dialect
        past = [Step(first.observation, Reply(first.reply.action, thought)) for thought in ("", "Because.")]
        prompts = [dialect.prompt(first.observation, [step]) for step in past]  # a chat template may cut them too
        return len({self._context.vlm.encoder.encode(prompt).keys.tobytes() for prompt in prompts}) > 1

    @property
    def spent(self) -> float:
        return self._drawn / (self.settings.epochs * self._epochs.size) if self.settings.epochs else 0.0

    def play(self, update: int, first: int, count: int) -> list[Group]:
        context, s, size = self._context, self.settings, self._epochs.size
        chosen = [self._epochs.order(n // size)[n % size] for n in range(self._drawn, self._drawn + count)]
        self._drawn += count
        jobs = [
            (index, derive_seed(context.recipe.seed, self.name, update, g, i))
            for g, index in enumerate(chosen, first)
            for i in range(s.group_size)
        ]
        policy, done = context.policy(s.temperature), dict[int, Episode]()
        workers, runner = context.recipe.env.size, context.pool.runner
        replay(self._recorded, policy, jobs, s.rule, self._patches, workers, done.__setitem__, runner=runner)
        # Longer rollouts are likelier to be lost, and only mismatches need the teacher: leaving one out biases a group.
        if lost := [episode for episode in done.values() if episode.reward is None]:
            whose = "the teacher" if context.recipe.rollout.engine == "local" else "a server"
            raise ServerError(f"{whose} failed: {lost[0].error}\nThe same command again resumes the run")
        episodes = [self._rescored(done[job], self._recorded[index]) for job, (index, _) in enumerate(jobs)]
        groups = [episodes[g * s.group_size : (g + 1) * s.group_size] for g in range(count)]
        return [Group(group, self._rollouts(group)) for group in groups]

    def _judged(self, episode: Episode) -> tuple[Step, ...]:
        """The steps that count. An excused one has no reward and no loss, and returns pass over it."""
        return tuple(
            s for s in episode.steps if s.comparison and not self._patches.excuses(s.comparison.recorded.labels)
        )

    def _rescored(self, episode: Episode, recorded: Episode) -> Episode:
        """A rollout succeeds if it matches every step that counts."""
        matched = sum(step.comparison.verdict.exact_match for step in self._judged(episode) if step.comparison)
        if matched == sum(not self._patches.excuses(step.labels) for step in recorded.steps):
            return replace(episode, reward=1.0, stop=StopReason.ENV_DONE)
        return episode

    def _rollouts(self, group: Sequence[Episode]) -> list[Rollout]:
        s, judged = self.settings, [replace(episode, steps=self._judged(episode)) for episode in group]
        if s.reward:
            return own.rollouts(s.reward, judged)
        return [Rollout(e.steps, tuple(step_reward(step, s.released) for step in e.steps)) for e in judged]

    def mix(self, fresh: list[Trajectory], update: int) -> list[Trajectory]:
        return fresh

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        steps = [step for episode in episodes for step in self._judged(episode)]
        return {
            "step_accuracy": fmean(step.comparison.verdict.exact_match for step in steps if step.comparison),
            "patches": sum(step.patch is not None for step in steps) / len(episodes),
            "epoch": self._drawn / self._epochs.size,
        }

    def stop(self) -> None:
        """It starts nothing early."""

    def save(self, folder: Path) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._drawn = state["drawn"]
