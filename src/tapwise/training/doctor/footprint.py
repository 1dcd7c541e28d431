"""The bytes that training takes, worked out from a model's config. No weights are read or downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError
from tapwise.models.settings import ModelSettings

FP32 = 4
_FAST_LOGITS = 32 << 20  # that the fast path holds at once


@dataclass(frozen=True)
class Shape:
    """Counts of parameters, and the config that they come from."""

    config: Any
    total: int
    decoder: int  # with the head
    trained: int

    def state(self, reference: bool) -> dict[str, int]:
        trained = FP32 * self.trained
        return {
            "weights": FP32 * self.total,
            "gradients": trained,
            "Adam": 2 * trained,
            "reference": reference * trained,
        }

    def checkpoint(self, settings: ModelSettings, reference: bool) -> int:
        return FP32 * ((self.trained if settings.lora_rank else self.total) + (2 + reference) * self.trained)

    def activations(self, settings: ModelSettings, bf16: bool) -> int:
        """Of the largest micro-batch. docs/troubleshooting.md explains each term."""
        from tapwise.models.shared import obstacle

        text, number = self.config.get_text_config(), 2 if bf16 else FP32
        fast = settings.fast_path and not obstacle(self.config)
        length, tokens = settings.max_prompt_tokens + settings.max_reply_tokens, largest_batch(settings)
        hidden, heads = text.hidden_size, text.num_attention_heads
        sharing = heads // (getattr(text, "num_key_value_heads", None) or heads)
        copies = max(4, length / 512) if fast else sharing  # of each key and value
        layer = FP32 * 4 * hidden + number * (6 * hidden + 4 * text.intermediate_size + 2 * copies * hidden / sharing)
        layers = text.num_hidden_layers
        kept = FP32 * layers * hidden + 2 * layer if settings.activation_checkpointing else layers * layer
        mask = number * length * (sharing if fast else 1)
        logits = min(tokens * text.vocab_size, _FAST_LOGITS) if fast else tokens * text.vocab_size
        # Autocast keeps its copy of a weight that is trained, and the backward pass keeps those of the others.
        casts = 2 * self.decoder * (bf16 and not (settings.lora_rank and settings.activation_checkpointing))
        return int(tokens * (kept + mask) + 3 * FP32 * logits + casts)


def largest_batch(settings: ModelSettings) -> int:
    return max(settings.micro_batch, settings.max_prompt_tokens + settings.max_reply_tokens)


def read_shape(settings: ModelSettings) -> Shape:
    import torch
    from transformers import AutoModelForImageTextToText

    config = _config(settings.path)
    try:
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
    except ValueError:
        raise ConfigError(f"{settings.path} is a {config.model_type}, which is no vision-language model") from None

    def count(*modules: Any) -> int:
        return sum(parameter.numel() for parameter in torch.nn.ModuleList(modules).parameters())

    total, decoder = count(model), count(model.get_decoder(), model.lm_head)
    if not settings.lora_rank:
        return Shape(config, total, decoder, total if settings.train_vision else decoder)
    adapted = (model.model if settings.train_vision else model.get_decoder()).modules()
    sides = sum(module.in_features + module.out_features for module in adapted if isinstance(module, torch.nn.Linear))
    return Shape(config, total + settings.lora_rank * sides, decoder, settings.lora_rank * sides)


def _config(path: str) -> Any:
    from transformers import AutoConfig

    from tapwise.models.folders import ADAPTER_CONFIG, find

    source: str | Path = path
    if path == "pocket" or Path(path).expanduser().exists():  # `find` would download a hub model's weights
        source = folder = find(path)
        if (folder / ADAPTER_CONFIG).is_file():
            return _config(json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
        if not any(folder.glob("*.safetensors")):
            raise ConfigError(f"{folder} holds no safetensors file; save the model again with `save_pretrained`")
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the config of {path!r}: {str(error).splitlines()[0]:.200}") from None
