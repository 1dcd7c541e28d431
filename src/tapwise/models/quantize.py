"""Holds a frozen decoder's linear layers in 4 bits, with bitsandbytes."""

from typing import Any

import torch
from torch import nn

from tapwise.core import ConfigError
from tapwise.core.extras import require
from tapwise.models.settings import ModelSettings


def check_quantizable(config: Any, settings: ModelSettings, trains: bool) -> None:
    if trains and not settings.lora_rank:
        raise ConfigError('model.quantize = "4bit" freezes the weights, so it needs LoRA: set model.lora_rank')
    if any(
        getattr(config.get_text_config(), key, 0) for key in ("num_experts", "num_local_experts", "n_routed_experts")
    ):
        raise ConfigError(
            f'model.quantize = "4bit" cannot shrink {settings.path}: '
            "its experts are most of its weights, and bitsandbytes does not quantise them"
        )
    require("quantize", 'model.quantize = "4bit"')


def quantize(layers: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Only one matrix at a time is on the device unquantised. `dtype` is that of the arithmetic."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in [name for name, layer in layers.named_modules() if type(layer) is nn.Linear and ".lora_" not in name]:
        layer: Any = layers.get_submodule(name)
        small = Linear4bit(layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta")
        weight: Any = Params4bit(layer.weight.data.to(dtype), quant_type="nf4", module=small)
        small.weight = weight.to(device)  # which quantises it
        small.bias = layer.bias
        small.support_avx512bf16_for_cpu = False  # after one pass of sampling, that kernel would drop all gradients
        layers.set_submodule(name, small)
