"""Carries prompts to a rank. A screenshot travels once, as PNG, for as long as the rank still holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tapwise.core import Screenshot
from tapwise.core.types import Message, Prompt, Sample
from tapwise.models.cache import SizedCache

_HELD_BYTES = 256 << 20


class _Sent(Screenshot):
    """It keeps its digest, which for a resized screenshot is not that of its pixels."""

    def __init__(self, digest: str, size: tuple[int, int], png: bytes) -> None:
        super().__init__(png)
        self.digest, self.size = digest, size


@dataclass(frozen=True)
class Parcel:
    screens: list[tuple[str, tuple[int, int], bytes]]  # digest, size, and PNG unless the rank has it
    prompts: list[list[tuple[str, list[str | int], bool | None]]]  # distinct; a number stands for a screenshot
    samples: list[tuple[int, Sample]]  # each without its prompt, after that prompt's number


class Sender:
    """Its cache sees the same calls as its receiver's, and so holds the same digests."""

    def __init__(self) -> None:
        self._held: SizedCache[bool] = SizedCache(_HELD_BYTES)

    def pack(self, samples: Sequence[Sample]) -> Parcel:
        numbers: dict[Screenshot, int] = {}
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(sample.prompt for sample in samples))}
        prompts = [
            [
                (
                    m.role,
                    [p if isinstance(p, str) else numbers.setdefault(p, len(numbers)) for p in m.parts],
                    m.thinking,
                )
                for m in one
            ]
            for one in distinct
        ]
        screens = []
        for screen in numbers:
            if png := b"" if self._held.get(screen.digest) else screen.png():
                self._held.put(screen.digest, True, len(png))
            screens.append((screen.digest, screen.size, png))
        return Parcel(screens, prompts, [(distinct[sample.prompt], replace(sample, prompt=())) for sample in samples])


class Receiver:
    def __init__(self) -> None:
        self._held: SizedCache[Screenshot] = SizedCache(_HELD_BYTES)

    def unpack(self, parcel: Parcel) -> list[Sample]:
        screens = []
        for digest, size, png in parcel.screens:
            if (screen := self._held.get(digest)) is None:
                self._held.put(digest, screen := _Sent(digest, size, png), len(png))
            screens.append(screen)
        prompts: list[Prompt] = [
            tuple(
                Message(role, tuple(p if isinstance(p, str) else screens[p] for p in parts), thinking)
                for role, parts, thinking in one
            )
            for one in parcel.prompts
        ]
        return [replace(sample, prompt=prompts[number]) for number, sample in parcel.samples]
