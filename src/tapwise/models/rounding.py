"""Rounds trained weights to 16 bits without losing a small update."""

import math
from functools import cache

import torch
from torch import Tensor

_PERIOD = 262_139  # a prime, so that no two rows of a matrix draw alike


@cache
def _draws(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(_PERIOD)  # not a seed that weights were drawn with
    return torch.rand(_PERIOD, generator=generator, dtype=torch.float32).to(device)


def _neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest value in `dtype`, the one on the other side, and the part of the way from the first to the second."""
    near = values.to(dtype)
    rest = values - near
    far = near.nextafter(torch.full_like(near, math.inf).copysign(rest.to(dtype)))
    return near, far, rest / (far.float() - near)


def is_swallowed(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding to the nearest would take back over 2% of an update to weights that were stored in `dtype`.

    Such an update leaves them close to where they were. Others lie, on average, a quarter step from the nearest.
    """
    if tensor.dtype != torch.float32 or dtype.itemsize != 2:
        return False
    sample = tensor.flatten()[:: tensor.numel() // _PERIOD | 1]
    return 0 < _neighbours(sample, dtype)[2].mean().item() < 0.248 - 0.5 / math.sqrt(max(1, len(sample)))


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest or, where that would swallow an update, stochastically, which keeps it on average.

    The draws are always the same, so equal weights give equal files.
    """
    if not is_swallowed(tensor, dtype):
        return tensor.to(dtype)
    result = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    for values, target in zip(tensor.flatten().split(_PERIOD), result.view(-1).split(_PERIOD), strict=True):
        near, far, part = _neighbours(values, dtype)
        torch.where(_draws(tensor.device)[: len(values)] < part, far, near, out=target)
    return result
