"""Compiles the element-wise parts of each layer, whose separate kernels would each cross the GPU's memory.

Matrix products stay outside, so one graph serves every layer and length, whether weights are adapted or quantised.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from tapwise.models.checked import Checked, compiled

_ALIGNMENT = 8  # bf16 products of another width take slow kernels


def fused(name: str, function: Callable[..., Any], on: bool = True) -> Checked:
    return Checked(f"compiling {name}", compiled(function) if on else function, function, on)


def fuse(model: nn.Module) -> list[Checked]:
    gate, norms = fused("the MLP's gate", _gate), dict[type, Checked]()
    for module in model.modules():
        if "RMSNorm" in (kind := type(module)).__name__:
            if kind not in norms:
                norms[kind] = fused(kind.__name__, kind.forward)
            module.forward = partial(norms[kind], module)
        elif hasattr(module, "gate_proj") and kind.__name__.endswith(("MLP", "Mlp")):
            module.forward = partial(_gated_mlp, module, gate)
    return [gate, *norms.values()]


def _gate(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _gated_mlp(mlp: Any, gate: Checked, hidden: Tensor) -> Tensor:
    """Qwen2.5-VL's tower is 3,420 wide. Zeros widen it for the call, and change neither the result nor the weights."""
    layers, extra = (mlp.gate_proj, mlp.up_proj, mlp.down_proj), -mlp.gate_proj.out_features % _ALIGNMENT
    if not extra or any(type(layer) is not nn.Linear or layer.bias is None for layer in layers):
        return mlp.down_proj(gate(mlp.act_fn, mlp.gate_proj(hidden), mlp.up_proj(hidden)))
    wide = [
        functional.linear(hidden, functional.pad(one.weight, (0, 0, 0, extra)), functional.pad(one.bias, (0, extra)))
        for one in layers[:2]
    ]
    return functional.linear(gate(mlp.act_fn, *wide), functional.pad(layers[2].weight, (0, extra)), layers[2].bias)
