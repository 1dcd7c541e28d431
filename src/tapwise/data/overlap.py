"""Whether two recordings of one goal are the same episode."""

import numpy as np
from PIL import Image

from tapwise.core import Episode, Screenshot

_THUMBNAIL = 24, 48
_NOISE = 6  # grey levels by which JPEG or resizing may move a thumbnail's pixel


class Repeats:
    """Decodes each screenshot at most once, and only when it is compared."""

    def __init__(self) -> None:
        self._thumbnails: dict[int, np.ndarray] = {}  # by identity, since a screenshot's hash would decode it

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
        return bool(np.abs(self._thumbnail(one) - self._thumbnail(other)).max() <= _NOISE)

    def _thumbnail(self, screenshot: Screenshot) -> np.ndarray:
        if id(screenshot) not in self._thumbnails:
            small = screenshot.image().convert("L").resize(_THUMBNAIL, Image.Resampling.BILINEAR)
            self._thumbnails[id(screenshot)] = np.asarray(small, np.int16)
        return self._thumbnails[id(screenshot)]
