"""A model in this process."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tapwise.core import Reply
from tapwise.core.types import Generation, Prompt, Turn
from tapwise.dialects import Dialect, make_dialect
from tapwise.envs.base import TreeNeed
from tapwise.policies.prompting import cut_short, prompts

if TYPE_CHECKING:
    from tapwise.models.vlm import Vlm

log = logging.getLogger(__name__)


def within_processor_limit(dialect: Dialect, vlm: "Vlm") -> Dialect:
    """If the model's processor shrank a screenshot again, answers in pixels would land in the wrong place."""
    settings, limit = dialect.settings, vlm.encoder.images.max_pixels
    if settings.grid or limit is None or settings.max_pixels <= limit:
        return dialect
    log.info("dialect.max_pixels is lowered to %d, the most that this model's processor takes", limit)
    return make_dialect(settings.model_copy(update={"max_pixels": limit}))


def fitted_prompt(vlm: "Vlm", dialect: Dialect, turn: Turn) -> Prompt:
    """The longest prompt within the model's budget or, if there is none, the shortest."""
    for prompt in prompts(dialect, turn):
        if vlm.encoder.length(prompt) <= vlm.settings.max_prompt_tokens:
            break
    return prompt


class LocalPolicy:
    batched = True

    def __init__(self, vlm: "Vlm", dialect: Dialect, temperature: float = 0) -> None:
        self._vlm, self.dialect, self._temperature = vlm, dialect, temperature
        self.tree_need: TreeNeed = "required" if dialect.settings.tree else "none"

    async def act(self, turns: Sequence[Turn]) -> list[Reply | None]:
        fitted = [fitted_prompt(self._vlm, self.dialect, turn) for turn in turns]
        generations = self._vlm.generate(fitted, [turn.seed for turn in turns], self._temperature)
        return [self._parsed(turn, one) if one else None for turn, one in zip(turns, generations, strict=True)]

    def _parsed(self, turn: Turn, generation: Generation) -> Reply:
        reply = self.dialect.parse(self._vlm.encoder.decode_reply(generation.tokens), turn.observation.screenshot.size)
        if generation.tokens[-1] not in self._vlm.encoder.stop_ids:
            reply = cut_short(reply, len(generation.tokens))
        return replace(reply, generation=generation)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._vlm.settings.path,
            "weights": self._vlm.digest[:16],
            "temperature": self._temperature,
            "model": self._vlm.settings.model_dump(),
            "dialect": self.dialect.settings.model_dump(),
        }
