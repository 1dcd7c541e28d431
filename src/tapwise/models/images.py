"""Turns a screenshot into a model's placeholder tokens and pixel tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoProcessor

from tapwise.core import ConfigError, Screenshot
from tapwise.models.cache import SizedCache

TILED = ("idefics3", "smolvlm")
_CACHE_BYTES = 128 << 20
_LAYOUTS = 1024  # image sizes


@dataclass(frozen=True)
class ImageLayout:
    ids: list[int]  # what replaces the chat template's image token
    grid: tuple[int, int] | None  # rows and columns of tokens, for models with M-RoPE


class Limits(NamedTuple):
    """The processor leaves an image alone if its sides are multiples of `patch` and its area is within these."""

    patch: int
    min_pixels: int
    max_pixels: int


def _levels(processor: Any) -> np.ndarray:
    """[3, 256]: what the processor makes of each level of each colour."""
    levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if processor.do_rescale:
        levels = processor.rescale(levels, processor.rescale_factor)
    if processor.do_normalize:
        levels = processor.normalize(levels, processor.image_mean, processor.image_std)
    return levels[:, 0].astype(np.float32)


class ImageReader:
    """Qwen-VL and GLM use the image processor alone, since their full processors need torchvision for video."""

    def __init__(self, folder: Path, config: Any, tile_pixels: int | None) -> None:
        self.token_id: int = config.image_token_id
        self.has_grid = hasattr(config.vision_config, "spatial_merge_size") and hasattr(config, "video_token_id")
        self._tiled = config.model_type in TILED
        # The PIL backend is always installed, so pixels do not depend on whether torchvision is.
        self.processor = (AutoImageProcessor if self.has_grid else AutoProcessor).from_pretrained(folder, backend="pil")
        self.limits: Limits | None = None
        if self.has_grid:  # GLM's limits count each frame of a patch
            frames = self.processor.temporal_patch_size if config.model_type == "glm4v" else 1
            least, most = (self.processor.size[edge] // frames for edge in ("shortest_edge", "longest_edge"))
            self.limits = Limits(self.processor.patch_size * self.processor.merge_size, least, most)
        self._layouts = lru_cache(_LAYOUTS)(lambda size: self._read(Image.new("RGB", size))[0])
        self._cache: SizedCache[dict[str, Tensor]] = SizedCache(_CACHE_BYTES)
        self._levels = _levels(self.processor) if type(self.processor).__name__ == "Qwen2VLImageProcessorPil" else None
        if tile_pixels:
            self._use_one_tile(config, tile_pixels)

    def _use_one_tile(self, config: Any, side: int) -> None:
        if not self._tiled:
            raise ConfigError("model.tile_pixels is for SmolVLM; shrink other models' images with dialect.max_pixels")
        unit = config.vision_config.patch_size * config.scale_factor
        if side % unit:
            raise ConfigError(f"model.tile_pixels must be a multiple of {unit}, not {side}")
        images = self.processor.image_processor
        images.do_image_splitting = False
        images.size, images.max_image_size = {"longest_edge": side}, {"longest_edge": side}
        self.processor.image_seq_len = (side // unit) ** 2

    def layout(self, screenshot: Screenshot) -> ImageLayout:
        """Depends on the size alone, so the screenshot is not decoded."""
        return self._layouts(screenshot.size)

    def tensors(self, screenshot: Screenshot) -> dict[str, Tensor]:
        if (found := self._cache.get(screenshot.digest)) is None:
            found = self._read(screenshot.image())[1] if self._levels is None else self._look_up(screenshot)
            self._cache.put(screenshot.digest, found, sum(tensor.nbytes for tensor in found.values()))
        return found

    def _look_up(self, screenshot: Screenshot) -> dict[str, Tensor]:
        """Qwen's processor's very bits, with the patches cut from bytes and a table in place of its arithmetic."""
        processor, grid = self.processor, self.layout(screenshot).grid
        assert grid and self._levels is not None
        (rows, columns), merge, patch = grid, processor.merge_size, processor.patch_size
        image, size = screenshot.image(), (columns * merge * patch, rows * merge * patch)
        if image.size != size:
            image = image.resize(size, processor.resample)
        values = np.empty((rows * columns * merge**2, 3, processor.temporal_patch_size, patch**2), np.float32)
        for colour, levels in enumerate(self._levels):
            plane = np.frombuffer(image.tobytes("raw", "RGB"[colour]), np.uint8)
            patches = plane.reshape(rows, merge, patch, columns, merge, patch).transpose(0, 3, 1, 4, 2, 5)
            values[:, colour] = levels.take(patches.reshape(len(values), 1, -1))
        return {
            "pixel_values": torch.from_numpy(values).flatten(1),
            "image_grid_thw": torch.tensor([[1, rows * merge, columns * merge]]),
        }

    def _read(self, image: Image.Image) -> tuple[ImageLayout, dict[str, Tensor]]:
        if self.has_grid:
            tensors = dict(self.processor(images=[image], return_tensors="pt"))
            rows, columns = (side // self.processor.merge_size for side in tensors["image_grid_thw"][0, 1:].tolist())
            return ImageLayout([self.token_id] * (rows * columns), (rows, columns)), tensors
        output = self.processor(
            text=self.processor.image_token, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        tensors = {name: value for name, value in output.items() if "pixel" in name or "image" in name}
        return ImageLayout(output["input_ids"][0].tolist(), None), tensors

    def batch(self, screenshots: Sequence[Screenshot], device: torch.device) -> dict[str, Tensor]:
        """The model's image arguments for these screenshots, in order."""
        inputs = [self.tensors(screenshot) for screenshot in screenshots]
        names = inputs[0] if inputs else ()
        return {name: torch.cat([one[name] for one in inputs], int(self._tiled)).to(device) for name in names}
