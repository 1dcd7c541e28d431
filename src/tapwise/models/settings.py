"""How a model is loaded and run. Imports no torch, so recipes validate at once."""

from typing import Literal

from pydantic import Field

from tapwise.core.settings import Settings


class ModelSettings(Settings):
    path: str = "pocket"  # a folder, a checkpoint, a hub id, or `pocket`
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the arithmetic; weights stay in fp32
    lora_rank: int = Field(default=0, ge=0)  # 0: full fine-tuning
    lora_alpha: float | None = Field(default=None, gt=0)  # None: twice the rank
    train_vision: bool = False
    activation_checkpointing: bool = False
    fast_path: bool = True
    flex_attention: bool = True  # for the fast path's scoring, on CUDA
    tile_pixels: int | None = Field(default=None, ge=16)  # SmolVLM: one square tile of this side for each screenshot
    micro_batch_tokens: int = Field(default=4096, ge=1)
    sample_batch_tokens: int = Field(default=16384, ge=1)
    max_prompt_tokens: int = Field(default=4096, ge=1)
    max_reply_tokens: int = Field(default=256, ge=1)
