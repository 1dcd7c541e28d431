"""A model in this process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tapwise.core import Reply
from tapwise.core.types import Prompt, Turn
from tapwise.dialects import Dialect
from tapwise.envs.base import TreeNeed
from tapwise.policies.prompting import prompts

if TYPE_CHECKING:
    from tapwise.models.vlm import Vlm


def fitted_prompt(vlm: "Vlm", dialect: Dialect, turn: Turn) -> Prompt:
    """The longest prompt within the model's budget or, if there is none, the shortest."""
    for prompt in prompts(dialect, turn):
        if vlm.encoder.length(prompt) <= vlm.settings.max_prompt_tokens:
            break
    return prompt


class LocalPolicy:
    batched = True

    def __init__(self, vlm: "Vlm", dialect: Dialect, temperature: float = 0) -> None:
        self._vlm, self._dialect, self._temperature = vlm, dialect, temperature
        self.tree_need: TreeNeed = "required" if dialect.settings.tree else "none"

    async def act(self, turns: Sequence[Turn]) -> list[Reply | None]:
        fitted = [fitted_prompt(self._vlm, self._dialect, turn) for turn in turns]
        generations = self._vlm.generate(fitted, [turn.seed for turn in turns], self._temperature)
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
            "weights": self._vlm.digest[:16],
            "temperature": self._temperature,
            "model": self._vlm.settings.model_dump(),
            "dialect": self._dialect.settings.model_dump(),
        }
