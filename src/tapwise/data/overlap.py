"""Whether two recordings of one goal are the same episode."""

import numpy as np
from PIL import Image

from tapwise.core import Episode, Screenshot

_SHRINK, _LARGEST = 6, (96, 192)  # of a thumbnail: enough to average out noise, and still show a changed word
_NOISE = 18  # grey levels by which JPEG or resizing may move a thumbnail's pixel


class Repeats:
    """Keeps a thumbnail of each screenshot that it has compared."""

    def __init__(self) -> None:
        self._thumbnails: dict[tuple[Screenshot, tuple[int, ...]], np.ndarray] = {}

    def __call__(self, one: Episode, other: Episode) -> bool:
        """Seeds decide. Without them: one id, one first screenshot, or screens that look alike from some step on."""
        if one.task and one.env and other.task and other.env:
            return (one.task, one.env) == (other.task, other.env)
        if one.id and one.id == other.id:
            return True
        ours, theirs = ([step.observation.screenshot for step in episode.steps] for episode in (one, other))
        return ours[0] == theirs[0] or self._goes_on(ours, theirs) or self._goes_on(theirs, ours)

    def _goes_on(self, whole: list[Screenshot], cut: list[Screenshot]) -> bool:
        """`cut` may lack steps at either end. Half of the shorter one must be shared."""
        shared = (min(len(whole), len(cut)) + 1) // 2
        return any(all(map(self._alike, whole[start:], cut)) for start in range(len(whole) - shared + 1))

    def _alike(self, one: Screenshot, other: Screenshot) -> bool:
        size = tuple(
            max(1, min(a // _SHRINK, b // _SHRINK, most))
            for a, b, most in zip(one.size, other.size, _LARGEST, strict=True)
        )
        return bool(np.abs(self._thumbnail(one, size).astype(np.int16) - self._thumbnail(other, size)).max() <= _NOISE)

    def _thumbnail(self, screenshot: Screenshot, size: tuple[int, ...]) -> np.ndarray:
        if (key := (screenshot, size)) not in self._thumbnails:
            self._thumbnails[key] = np.asarray(
                screenshot.image().convert("L").resize(list(size), Image.Resampling.BILINEAR)
            )
        return self._thumbnails[key]
