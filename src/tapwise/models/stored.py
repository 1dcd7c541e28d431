"""Tensors that stay in their memory-mapped files until they are asked for."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tapwise.core import CheckpointError
from tapwise.models.rounding import rounded


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    otherwise: "Stored | None" = None  # a second reading of the files, which only the model's shapes can rule in

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def cast(self, dtype: torch.dtype | None, nearest: bool = True) -> "Stored":
        if dtype is None or dtype == self.dtype or not self.dtype.is_floating_point:
            return self
        return Stored(self.shape, dtype, lambda: self.load().to(dtype) if nearest else rounded(self.load(), dtype))

    def transposed(self) -> "Stored":
        return Stored((*self.shape[:-2], *self.shape[:-3:-1]), self.dtype, lambda: self.load().mT)

    def fitted(self, shape: Sequence[int]) -> "Stored":
        return self.otherwise if self.otherwise and self.otherwise.shape == tuple(shape) else self


Weights = dict[str, Stored]


def whole(tensor: Tensor) -> Stored:
    return Stored(tuple(tensor.shape), tensor.dtype, tensor.detach)


def joined(pieces: Sequence[Tensor], dim: int, label: str) -> Stored:
    """A rank whose share is empty may have stored it with any shape."""
    pieces = [piece.detach() for piece in pieces if piece.numel()] or pieces[:1]
    kinds = {(piece.dtype, piece.ndim, piece.shape[:dim], piece.shape[dim + 1 :]) for piece in pieces}
    if len(kinds) > 1 or dim >= pieces[0].ndim:
        found = ", ".join(f"{piece.dtype} {list(piece.shape)}" for piece in pieces)
        raise CheckpointError(f"the shards of {label} do not fit together: {found:.300}")
    shape = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    return Stored(tuple(shape), pieces[0].dtype, lambda: torch.cat(list(pieces), dim))


def read_safetensors(files: Iterable[Path]) -> Weights:
    weights: Weights = {}
    for path in files:
        try:
            weights |= {name: whole(tensor) for name, tensor in load_file(path).items()}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is missing, cut short or damaged: {error}") from None
    return weights


def main_dtype(weights: Weights) -> torch.dtype:
    """Of most of the weights."""
    sizes: Counter[torch.dtype] = Counter()
    for stored in weights.values():
        sizes[stored.dtype] += stored.nbytes // stored.dtype.itemsize
    return sizes.most_common(1)[0][0]


def listing(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
