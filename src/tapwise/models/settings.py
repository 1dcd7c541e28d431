"""How a model is loaded and run. Imports no torch, so recipes validate at once."""

from typing import Literal

from pydantic import Field

from tapwise.core.settings import Settings


class ModelSettings(Settings):
    path: str = "pocket"
    """A folder, hub id, run folder or checkpoint, or `pocket`."""
    revision: str | None = Field(default=None, min_length=1)
    """The branch, tag or commit of a hub id. Unset: its main branch."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda` or `cuda:N`. `auto` takes CUDA if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; `auto` is bf16 on CUDA. Trained weights are fp32, and frozen ones keep the checkpoint's
    dtype."""
    quantize: Literal["none", "4bit"] = "none"
    """`4bit` holds the frozen decoder in NF4. It needs LoRA and the extra `quantize`."""
    lora_rank: int = Field(default=0, ge=0)
    """0 is full fine-tuning."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """LoRA's scale. Unset: twice the rank."""
    lora_targets: list[str] = Field(default_factory=list)
    """The linear layers that LoRA adapts, by the end of their names, such as `["q_proj", "v_proj"]`. Empty: every one
    in the trained parts."""
    train_vision: bool = False
    """Train the vision tower and its projector too."""
    activation_checkpointing: bool = False
    """Trades compute for memory."""
    fast_path: bool = True
    """Compute each distinct screenshot and prefix once."""
    flex_attention: bool = True
    """On CUDA, the fast path trains with a compiled block-sparse kernel. False takes the CPU's attention."""
    tile_pixels: int | None = Field(default=None, ge=16)
    """SmolVLM only: one square tile of this side, a multiple of 64. Unset: the model's own tiling."""
    micro_batch_tokens: int = Field(default=4096, ge=1)
    """Tokens in one forward and backward pass. A longer sample goes alone."""
    sample_batch_tokens: int = Field(default=16384, ge=1)
    """Prompt tokens in one sampling batch."""
    max_prompt_tokens: int = Field(default=4096, ge=1)
    """The oldest history is dropped until a prompt fits. If it still does not, a recorded step is refused by name, and
    an episode stops as `prompt_too_long`."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """Sampling stops here. A longer recorded action is refused, and a teacher's longer replies are dropped."""
