"""An episode's screenshots, from inside the run and its image root alone."""

import io
import os
from pathlib import Path

from PIL import Image

from tapwise.core import Screenshot
from tapwise.core.screenshot import rgb, upright_size
from tapwise.data.images import places
from tapwise.viewer.run import MissingError, Run

MAX_PIXELS = 1 << 25
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF")
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class Picture(Screenshot):
    """Knows its step, through resizing too. One that cannot be shown is blank, and `problem` says why."""

    def __init__(self, step: int, path: Path | None, size: tuple[int, int], problem: str = "") -> None:
        super().__init__(self._pixels)
        self.step, self.path, self.size, self.problem = step, path, size, problem

    @classmethod
    def find(cls, run: Run, file: Path, step: int, name: str, guess: tuple[int, int]) -> "Picture":
        problem = "is missing"
        for path in filter(os.path.isfile, places(name, file.parent, run.image_root) if 0 < len(name) < 4096 else ()):
            if not (real := run.inside(path, image=True)):
                continue
            try:
                with Image.open(real, formats=_FORMATS) as image:
                    if image.width * image.height <= MAX_PIXELS:
                        return cls(step, real, upright_size(image))
                problem = "is too large"
            except _UNREADABLE:
                problem = "is not an image"
        return cls(step, None, guess, problem)

    def resized(self, size: tuple[int, int]) -> "Picture":
        return Picture(self.step, self.path, size, self.problem)

    def _pixels(self) -> Image.Image:
        try:
            return self._read()
        except MissingError:
            return Image.new("RGB", (1, 1), "#e8eaf0")

    def _read(self) -> Image.Image:
        try:
            if self.path:
                with Image.open(self.path, formats=_FORMATS) as image:
                    return rgb(image)
        except _UNREADABLE:
            pass
        raise MissingError(f"This screenshot {self.problem or 'is damaged'}")

    def encoded(self, side: int) -> bytes:
        """As WebP: pixels and nothing else of the file, within a square of this side. Small ones lose nothing."""
        image, buffer = self._read(), io.BytesIO()
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
        image.info.clear()
        image.save(buffer, "WEBP", lossless=max(self.size) <= 400, quality=80, method=1)
        return buffer.getvalue()
