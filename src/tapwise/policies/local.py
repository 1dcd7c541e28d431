"""A model in this process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tapwise.core import Reply
from tapwise.core.types import Turn
from tapwise.dialects import Dialect
from tapwise.models.vlm import Vlm


class LocalPolicy:
    batched = True

    def __init__(self, vlm: Vlm, dialect: Dialect, temperature: float = 0) -> None:
        self._vlm, self._dialect, self._temperature = vlm, dialect, temperature

    async def act(self, turns: Sequence[Turn]) -> list[Reply | None]:
        prompts = [self._dialect.prompt(turn.observation, turn.history) for turn in turns]
        generations = self._vlm.generate(prompts, [turn.seed for turn in turns], self._temperature)
        replies: list[Reply | None] = [None] * len(turns)
        for i, generation in enumerate(generations):
            if generation:
                text = self._vlm.encoder.decode_reply(generation.tokens)
                replies[i] = replace(
                    self._dialect.parse(text, turns[i].observation.screenshot.size), generation=generation
                )
        return replies

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._vlm.settings.path,
            "temperature": self._temperature,
            "model": self._vlm.settings.model_dump(),
            "dialect": self._dialect.settings.model_dump(),
        }
