"""Reasoning-free SFT, and the schedule that reasoning SFT shares."""

import math
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from tapwise.core.seeds import derive_seed
from tapwise.core.types import Prompt, Sample
from tapwise.learner.learner import Objective
from tapwise.training.recipe import SftSettings
from tapwise.training.stage import Batch, Context


class Schedule:
    """Shuffled epochs over weighted items, with the learning rate falling to a tenth on a cosine."""

    def __init__(self, weights: Sequence[float], epochs: int, settings: SftSettings, seed: int) -> None:
        self._weights, self._settings, self._seed = weights, settings, seed
        self._size = max(1, round(sum(weights)))
        self._per_epoch = math.ceil(self._size / settings.batch_size)
        self.total = epochs * self._per_epoch
        self._epoch, self._order = -1, list[int]()

    def rows(self, update: int) -> list[int]:
        epoch, index = divmod(update, self._per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._draw(Random(derive_seed(self._seed, epoch)))
        return self._order[index :: self._per_epoch]

    def _draw(self, rng: Random) -> list[int]:
        """Systematic sampling: an item of weight 2.5 appears two or three times."""
        order: list[int] = []
        scale, reached = self._size / sum(self._weights), rng.uniform(0.001, 0.999)
        for row in rng.sample(range(len(self._weights)), len(self._weights)):
            reached += self._weights[row] * scale
            order += [row] * (int(reached) - len(order))
        rng.shuffle(order)
        return order

    def lr(self, update: int) -> float:
        return self._settings.lr * (0.55 + 0.45 * math.cos(math.pi * update / max(1, self.total - 1)))


def supervised(pairs: Sequence[tuple[Prompt, tuple[int, ...]]]) -> list[Sample]:
    """Samples whose loss is the mean over all their reply tokens."""
    total = sum(len(tokens) for _, tokens in pairs)
    return [Sample(prompt, tokens, len(tokens) / total) for prompt, tokens in pairs]


class SftStage:
    def __init__(self, context: Context) -> None:
        self._context, self.settings = context, context.recipe.sft
        self.objective = Objective(self.settings.grad_clip, self.settings.weight_decay)
        weights, seed = [example.weight for example in context.examples], derive_seed(context.recipe.seed, "sft")
        self._schedule = Schedule(weights, self.settings.epochs, self.settings, seed)
        self.total = self._schedule.total

    def finished(self, update: int) -> bool:
        return update >= self.total

    def batch(self, update: int) -> Batch:
        context, pairs = self._context, []
        for row in self._schedule.rows(update):
            example = context.examples[row]
            label = context.vlm.encoder.encode_reply(example.label(context.dialect))
            pairs.append((example.prompt(context.dialect), label))
        return Batch(supervised(pairs), self._schedule.lr(update))

    def save(self, folder: Path) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        """The update's number is all of its state."""
