"""How a model is loaded and run. Imports no torch, so recipes validate at once."""

from typing import Literal

from pydantic import Field

from tapwise.core.settings import Settings

_GROUP = 8  # rollouts that the default batches hold


class ModelSettings(Settings):
    path: str = "pocket"
    """A folder, hub id, run folder or checkpoint, or `pocket`."""
    revision: str | None = Field(default=None, min_length=1)
    """The branch, tag or commit of a hub id. Unset: its main branch."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda` or `cuda:N`. `auto` takes CUDA if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the arithmetic; `auto` is bf16 on CUDA and fp32 on a CPU. Trained weights are fp32. Frozen ones keep the
    checkpoint's dtype under bf16."""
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
    activation_checkpointing: bool | None = None
    """Trades compute for memory. Unset: on for a model of a billion parameters or more."""
    fast_path: bool = True
    """Compute each distinct screenshot and prefix once."""
    flex_attention: bool = True
    """On CUDA, the fast path trains with a compiled block-sparse kernel. False takes plain attention."""
    compile: bool = True
    """On CUDA, compile norms and gates, decode in CUDA graphs, and use flash-linear-attention if it is installed."""
    tile_pixels: int | None = Field(default=None, ge=16)
    """SmolVLM only: one square tile of this side, a multiple of 64. Unset: the model's own tiling."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward and backward pass. A longer sample goes alone. Unset: the longest prompt and 8 replies,
    or as many as 4096 tokens hold."""
    sample_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one sampling batch, and so the bound on the sampler's cache. Unset: 8 times the longest prompt and
    reply, and at least 16384."""
    max_prompt_tokens: int = Field(default=4096, ge=1)
    """The oldest history is dropped until a prompt fits. If it still does not, a recorded step is refused by name, and
    an episode stops as `prompt_too_long`."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """Sampling stops here. A longer recorded action is refused, and a teacher's longer replies are dropped."""

    @property
    def micro_batch(self) -> int:
        replies = max(self.max_reply_tokens, min(_GROUP * self.max_reply_tokens, 4096))
        return self.micro_batch_tokens or max(4096, self.max_prompt_tokens + replies)

    @property
    def sample_batch(self) -> int:
        return self.sample_batch_tokens or max(16384, _GROUP * (self.max_prompt_tokens + self.max_reply_tokens))

    def checkpoints_activations(self, parameters: int) -> bool:
        return parameters >= 10**9 if self.activation_checkpointing is None else self.activation_checkpointing
