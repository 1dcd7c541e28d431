"""Attention over a prefix tree, at a cost linear in the tree's size.

Queries go in blocks of consecutive nodes. In depth-first order, a block can see only itself and the ancestors of its
first node, so each block gathers just those keys and no mask over the whole tree is ever built. This suits the many
short sequences of a small model on the CPU. Deep trees take runs.py, or on CUDA flex.py's kernel.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tapwise.models.tree import Tree

NAME = "tapwise_tree"
_BANDS = 4
_BANDED_DEPTH = 256  # in a shallower tree, padding costs less than the further calls


class Attention(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, tokens, width] to [1, tokens, heads, width]."""


class KeyValueStore:
    """Every node's keys and values by layer, for sampling."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, int]] = {}

    def append(self, layer: int, new: Tensor) -> Tensor:
        store, used = self._layers.get(layer, (new[:0], 0))
        end = used + len(new)
        if end > len(store):
            store = torch.cat([store[:used], new.new_empty(len(new) + end // 4, *new.shape[1:])])
        store[used:end] = new
        self._layers[layer] = store, end
        return store


@dataclass(frozen=True)
class Blocks:
    keys: Tensor  # [blocks, keys]: node numbers
    mask: Tensor  # [blocks, 1, queries, keys]: which of them each query sees
    store: KeyValueStore | None = None
    order: Tensor | None = None  # the blocks by their number of keys, where they are taken in bands
    bands: tuple["Blocks", ...] = ()  # runs of that order, each padded only to its own longest block
    _biases: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)

    def bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        """The mask as attention takes it. All layers share one, or each would keep its own for the backward pass."""
        if (repeats, dtype) not in self._biases:
            bias = torch.zeros_like(self.mask, dtype=dtype).masked_fill(~self.mask, -torch.inf)
            self._biases[repeats, dtype] = bias.repeat(1, 1, repeats, 1)
        return self._biases[repeats, dtype]

    @classmethod
    def of(cls, tree: Tree, device: torch.device, store: KeyValueStore | None = None) -> "Blocks":
        count, depth = len(tree.keys), max(map(len, tree.paths))
        size = min(count, max(32, min(depth // 4, 512)))
        queries = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        seen = [
            np.concatenate([np.flatnonzero(tree.ends[:first] > first), np.arange(first, last + 1)])
            for first, last in queries[:, [0, -1]].tolist()
        ]
        keys, real = pad(seen)
        key, query = keys[:, None, :], queries[:, :, None]
        mask = real[:, None, :] & (key <= query) & (query < tree.ends[key])
        whole = cls(torch.from_numpy(keys).to(device), torch.from_numpy(mask[:, None]).to(device), store)
        return whole._in_bands(real.sum(1)) if depth >= _BANDED_DEPTH else whole

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (_, heads, count, width), dtype = query.shape, value.dtype
        many, _, size, _ = self.mask.shape
        pairs = torch.stack([key[0].transpose(0, 1).to(dtype), value[0].transpose(0, 1)], 1)
        if self.store:
            pairs = self.store.append(layer, pairs)
        query = functional.pad(query[0].transpose(0, 1).to(dtype), (0, 0, 0, 0, 0, many * size - count))
        query = query.view(many, size, heads, width)
        if self.order is None:
            output = _attend_blocks(query, pairs, self, scale)
        else:
            parts = query.index_select(0, self.order).split([len(band.keys) for band in self.bands])
            outputs = [_attend_blocks(part, pairs, band, scale) for part, band in zip(parts, self.bands, strict=True)]
            output = torch.cat(outputs).index_select(0, self.order.argsort())
        return output.reshape(1, -1, heads, width)[:, :count]

    def _in_bands(self, lengths: np.ndarray) -> "Blocks":
        order, bands = lengths.argsort(kind="stable"), []
        for rows in np.array_split(order, min(_BANDS, len(order))):
            chosen, longest = torch.from_numpy(rows), lengths[rows[-1]]
            bands.append(Blocks(self.keys[chosen, -longest:], self.mask[chosen, :, :, -longest:]))
        return replace(self, order=torch.from_numpy(order), bands=tuple(bands))


def pad(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows padded with zeros on the left, and which entries are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    padded = np.zeros(real.shape, np.int64)
    padded[real] = np.concatenate(rows)
    return padded, real


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, blocks: Attention | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if blocks is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    return blocks.attend(module.layer_idx, query, key, value, kwargs.get("scaling")), None


def _attend_blocks(query: Tensor, pairs: Tensor, blocks: Blocks, scale: float | None) -> Tensor:
    (many, size, heads, width), groups = query.shape, pairs.shape[2]
    key, value = pairs.index_select(0, blocks.keys.flatten()).view(many, -1, 2, groups, width).permute(2, 0, 3, 1, 4)
    # Query heads that share a key head are laid side by side as further queries, so keys are not repeated.
    query = query.transpose(1, 2).reshape(many, groups, -1, width)
    mask = blocks.bias(heads // groups, query.dtype)
    output = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(many, heads, size, width).transpose(1, 2)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
