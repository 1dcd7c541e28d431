"""Reasoning SFT: bootstrap from a teacher, fine-tune, then refine on the model's own best samples."""

import logging
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from tapwise.core import Reply, TrainingStoppedError
from tapwise.core.progress import progress_bar
from tapwise.core.seeds import derive_seed
from tapwise.core.types import Turn
from tapwise.data.match import match_score
from tapwise.learner.learner import Objective
from tapwise.policies import load_policy
from tapwise.policies.base import Policy
from tapwise.training.dataset import Example
from tapwise.training.sft import Schedule, supervised
from tapwise.training.stage import Batch, Context

log = logging.getLogger(__name__)

SAMPLED_STEPS = 32  # in one call


class ReasonStage:
    """Kept replies accumulate, and each round goes on from the last one's weights."""

    def __init__(self, context: Context) -> None:
        self._context, self.settings = context, context.recipe.reason
        self.objective = Objective(self.settings.grad_clip, self.settings.weight_decay)
        self._examples = context.examples_for("reason", self.settings.max_episodes)
        self._kept: list[tuple[int, tuple[int, ...]]] = []  # an example's number, and a reply's tokens
        self._round = -1  # 0 is the bootstrap
        self._start = self.total = 0  # the updates at which this round starts and ends

    def finished(self, update: int) -> bool:
        return update >= self.total and self._round == self.settings.rounds

    def batch(self, update: int) -> Batch:
        context, metrics = self._context, {}
        if update >= self.total:
            self._round, self._start = self._round + 1, update
            found = list(self._refine() if self._round else self._bootstrap())
            self._kept = list(dict.fromkeys(self._kept + found))
            covered = len({row for row, _ in found}) / len(self._examples)
            metrics = {"round": self._round, "matched": covered, "replies": len(self._kept)}
            log.info(
                "reason: round %d matched %.0f%% of the steps; %d replies", self._round, 100 * covered, len(self._kept)
            )
            if not self._kept:
                raise TrainingStoppedError(
                    f"the teacher {self.settings.teacher!r} never gave a reason and the recorded action "
                    "within model.max_reply_tokens"
                )
            self._plan()
        chosen = [self._kept[i] for i in self._schedule.rows(update - self._start)]
        samples = supervised([(context.prompt(self._examples[row]), tokens) for row, tokens in chosen])
        return Batch([samples], self._schedule.lr(update - self._start), metrics)

    def _plan(self) -> None:
        weights = [self._examples[row].weight for row, _ in self._kept]
        epochs = self.settings.round_epochs if self._round else self.settings.epochs
        self._schedule = Schedule(
            weights, epochs, self.settings, derive_seed(self._context.recipe.seed, "reason", self._round)
        )
        self.total = self._start + self._schedule.total

    def _bootstrap(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Every matching reply of the teacher, rewritten in the student's dialect."""
        context, dropped = self._context, 0
        context.vlm.path.forget_prompts()  # a local teacher needs the room
        teacher = load_policy(
            self.settings.teacher, self.settings.temperature, context.recipe.model.device, context.recipe.teacher
        )
        for row, matches in self._matches(teacher):
            for _, reply in matches:
                if tokens := self._rewritten(row, reply):
                    yield row, tokens
                else:
                    dropped += 1
        if dropped:
            log.warning(
                "reason: dropped %d teacher replies that do not fit the dialect or model.max_reply_tokens = %d",
                dropped,
                context.recipe.model.max_reply_tokens,
            )

    def _refine(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """For each step, the model's closest matching reply; of equally close ones, the likeliest."""
        as_sampled = self._context.dialect.settings.thinking is None  # otherwise its think tags may be amiss
        for row, matches in self._matches(self._context.policy(self.settings.temperature)):
            ranked = [
                (score, fmean(g.logprobs), tokens)
                for score, reply in matches
                if (g := reply.generation) and (tokens := g.tokens if as_sampled else self._rewritten(row, reply))
            ]
            if ranked:
                yield row, max(ranked)[2]

    def _rewritten(self, row: int, reply: Reply) -> tuple[int, ...]:
        """As the student should say it. Empty if it does not fit its dialect or its token limit."""
        dialect, vlm = self._context.dialect, self._context.vlm
        assert reply.action
        try:
            text = dialect.say(reply.action, reply.thought, self._examples[row].step.observation.screenshot.size)
        except ValueError:
            return ()
        tokens = vlm.encoder.encode_reply(text, dialect.settings.thinking)
        return tokens if len(tokens) <= vlm.settings.max_reply_tokens else ()

    def _matches(self, policy: Policy) -> Iterator[tuple[int, list[tuple[float, Reply]]]]:
        """Each step's sampled replies that ended, give a reason and match the recorded action."""
        examples, count = self._examples, self.settings.samples
        with progress_bar("reason: sampling", len(examples)) as bar:
            for start in range(0, len(examples), SAMPLED_STEPS):
                rows = range(start, min(start + SAMPLED_STEPS, len(examples)))
                turns = [self._turn(examples[row], row, i) for row in rows for i in range(count)]
                replies = self._context.pool.runner.run(policy.act(turns))
                for i, row in enumerate(rows):
                    own = [r for r in replies[i * count : (i + 1) * count] if r and r.thought and not r.cut]
                    scored = [(match_score(r.action, examples[row].step), r) for r in own if r.action]
                    yield row, [(score, reply) for score, reply in scored if score]
                    bar.advance()

    def _turn(self, example: Example, row: int, sample: int) -> Turn:
        """On a recorded step, the expert is whoever was recorded."""
        seed = derive_seed(self._context.recipe.seed, "reason", self._round, row, sample)
        return Turn(example.step.observation, example.history, seed, lambda: example.step.reply)

    def save(self, folder: Path) -> dict[str, Any]:
        return {"round": self._round, "start": self._start, "kept": self._kept}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._round, self._start = state["round"], state["start"]
        self._kept = [(row, tuple(tokens)) for row, tokens in state["kept"]]
        if self._kept:
            self._plan()
