"""Reasoning-free SFT, and the schedule that reasoning SFT shares."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

from tapwise.core.seeds import derive_seed
from tapwise.core.types import Prompt, Sample
from tapwise.learner.learner import Objective
from tapwise.training.settings import SftSettings
from tapwise.training.stage import Batch, Context


class Epochs:
    """Shuffled passes over weighted items, by systematic sampling: one of weight 2.5 appears two or three times."""

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._weights, self._seed = weights, seed
        self.size = max(1, round(sum(weights)))
        self.order = lru_cache(1)(self._draw)

    def _draw(self, epoch: int) -> list[int]:
        rng, order = Random(derive_seed(self._seed, epoch)), list[int]()
        scale, reached = self.size / sum(self._weights), rng.uniform(0.001, 0.999)
        for row in rng.sample(range(len(self._weights)), len(self._weights)):
            reached += self._weights[row] * scale
            order += [row] * (int(reached) - len(order))
        rng.shuffle(order)
        return order


class Schedule:
    """Epochs in batches, each with its learning rate."""

    def __init__(self, weights: Sequence[float], epochs: int, settings: SftSettings, seed: int) -> None:
        self._epochs, self._settings = Epochs(weights, seed), settings
        self._per_epoch = math.ceil(self._epochs.size / settings.batch_size)
        self.total = epochs * self._per_epoch

    def rows(self, update: int) -> list[int]:
        epoch, index = divmod(update, self._per_epoch)
        return self._epochs.order(epoch)[index :: self._per_epoch]

    def lr(self, update: int) -> float:
        return self._settings.lr_at(update, self.total)


def supervised(pairs: Sequence[tuple[Prompt, tuple[int, ...]]]) -> list[Sample]:
    """Samples whose loss is the mean over all their reply tokens."""
    total = sum(len(tokens) for _, tokens in pairs)
    return [Sample(prompt, tokens, len(tokens) / total) for prompt, tokens in pairs]


class SftStage:
    def __init__(self, context: Context) -> None:
        self._context, self.settings = context, context.recipe.sft
        self.objective = Objective(self.settings.grad_clip, self.settings.weight_decay)
        self._examples = context.examples_for("sft", self.settings.max_episodes)
        weights, seed = [example.weight for example in self._examples], derive_seed(context.recipe.seed, "sft")
        self._schedule = Schedule(weights, self.settings.epochs, self.settings, seed)
        self.total = self._schedule.total

    def finished(self, update: int) -> bool:
        return update >= self.total

    def batch(self, update: int) -> Batch:
        context, pairs = self._context, []
        for row in self._schedule.rows(update):
            example = self._examples[row]
            label = context.vlm.encoder.encode_reply(example.label(context.dialect), context.dialect.settings.thinking)
            pairs.append((context.prompt(example), label))
        return Batch([supervised(pairs)], self._schedule.lr(update))

    def save(self, folder: Path) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        """The update's number is all of its state."""
