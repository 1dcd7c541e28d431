"""A history that loses its screenshots in blocks, so that within a block each prompt extends the last."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from tapwise.core import Observation, Step
from tapwise.core.types import Prompt
from tapwise.dialects.base import Dialect, DialectSettings


def windows(settings: DialectSettings, steps: int) -> Iterator[tuple[int, int]]:
    """The first past step that is shown, and the first with its screenshot: for the whole prompt, then shorter ones.

    Steps go only when screenshots do, and a token budget takes whole blocks, then halves: else the prompt would slide.
    """
    images = min(settings.images, settings.history + 1)
    block = min(settings.history_block, images)
    first = max(0, steps - images + block) // block * block
    while True:
        start = max(0, first + images - 1 - settings.history)
        yield start, first
        if first == steps:
            break
        while first + block > steps:
            block = (block + 1) // 2
        first += block
    yield from ((later, steps) for later in range(start + 1, steps + 1))


class Blocks(Dialect):
    has_blocks = True

    @abstractmethod
    def _growing(self, observation: Observation, past: Sequence[Step], blind: int) -> Prompt:
        """The first `blind` steps have lost their screens. The others are shown as they were when they were current."""

    def _shown(self, history: Sequence[Step]) -> Sequence[Step]:
        return history

    def prompts(self, observation: Observation, history: Sequence[Step]) -> Iterator[Prompt]:
        if not self.settings.history_block:
            return super().prompts(observation, history)
        past = self._shown(history)
        return (
            self._growing(observation, past[start:], first - start)
            for start, first in windows(self.settings, len(past))
        )
