"""Reads new weights and LoRA adapters, from safetensors only, and checks them whole before any is used."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tapwise.core import TapwiseError
from tapwise.models import folders
from tapwise.server.errors import RequestError


def _tensors(path: str, pattern: str) -> dict[str, Tensor]:
    """`path` is a folder here, never a hub id."""
    try:
        files = sorted(Path(path).glob(pattern)) if path and Path(path).is_dir() else []
        tensors = {name: tensor for file in files if file.is_file() for name, tensor in load_file(file).items()}
    except (OSError, ValueError, SafetensorError) as error:
        raise RequestError(f"Cannot read the weights in {path}: {error}") from None
    if not tensors:
        raise RequestError(f"The server sees no folder {path} that holds {pattern}", 404)
    for name, tensor in tensors.items():
        if not tensor.float().sum().isfinite():
            raise RequestError(f"{name} in {path} is not finite")
    return tensors


def read_weights(path: str, model: Any) -> dict[str, Tensor]:
    """A value for each of the model's tensors, under the model's own names."""
    tensors, own = _tensors(path, "*.safetensors"), model.state_dict()
    if (Path(path) / folders.ADAPTER_CONFIG).exists():
        raise RequestError(f"{path} holds a LoRA adapter, which has a route of its own")
    # Some families are stored under other names, or transposed, which only transformers can undo.
    if any(name not in own or (".experts." in name and one.shape != own[name].shape) for name, one in tensors.items()):
        try:
            tensors = folders.read(Path(path), None).state_dict()
        except (TapwiseError, RuntimeError) as error:
            raise RequestError(str(error)) from None
    odd = [name for name, tensor in tensors.items() if name not in own or own[name].shape != tensor.shape]
    filled = {own[name].data_ptr() for name in tensors if name in own}  # tied tensors are saved once
    if odd := odd or [name for name, tensor in own.items() if tensor.data_ptr() not in filled]:
        raise RequestError(f"{path} does not fit the served model: {len(odd)} tensors differ, such as {odd[0]}")
    return tensors


class _PlainLora(BaseModel):
    peft_type: Literal["LORA"]
    r: int = Field(ge=1)
    lora_alpha: float = Field(allow_inf_nan=False)
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = Field(default=None, max_length=0)
    alora_invocation_tokens: None = None


class Adapter:
    """Added by hooks, so that the base model's tensors keep their names and values however many adapters there are."""

    def __init__(self, path: str, model: Any) -> None:
        self.path, tensors = path, _tensors(path, folders.ADAPTER_WEIGHTS)
        try:
            config = _PlainLora.model_validate_json((Path(path) / folders.ADAPTER_CONFIG).read_bytes())
        except (OSError, ValidationError):
            raise RequestError(f"{path} has no {folders.ADAPTER_CONFIG} that describes a plain LoRA") from None
        for name in [name for name in tensors if ".in_proj_q." in name]:  # as SGLang takes a delta net's `in_proj_qkv`
            names = [name.replace(".in_proj_q.", f".in_proj_{letters}.") for letters in ("q", "k", "v", "qkv")]
            parts = [tensors[one] for one in names[:3] if one in tensors]
            joins = all(
                part.shape[1:] == parts[0].shape[1:] if "lora_B" in name else part.equal(parts[0]) for part in parts
            )
            if len(parts) == 3 and joins and parts[0].ndim == 2:
                tensors = {one: tensor for one, tensor in tensors.items() if one not in names}
                tensors[names[3]] = torch.cat(parts) if "lora_B" in name else parts[0]
        self._scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
        self._pairs: dict[nn.Module, list[Tensor]] = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                keys = [f"base_model.model.{name}.lora_{half}.weight" for half in "AB"]
                shapes = [tuple(tensors[key].shape) for key in keys if key in tensors]
                if shapes == [(config.r, layer.in_features), (layer.out_features, config.r)]:
                    self._pairs[layer] = [tensors.pop(key).to(layer.weight, copy=True) for key in keys]
        if tensors:
            raise RequestError(
                f"{path} does not fit the served model: {len(tensors)} tensors differ, such as {min(tensors)}"
            )

    def _add(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = self._pairs[layer]
        return output + nn.functional.linear(nn.functional.linear(inputs[0], down), up) * self._scale

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._pairs:
                hooks.enter_context(layer.register_forward_hook(self._add))
            yield
