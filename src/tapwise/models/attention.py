"""Attention over a prefix tree, at a cost linear in the tree's size.

Queries go in blocks of consecutive nodes. In depth-first order, a block can see only itself and the ancestors of its
first node, so each block gathers just those keys and no mask over the whole tree is ever built. Scoring on CUDA
takes flex.py's kernel instead.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tapwise.models.flex import SparseBlocks
from tapwise.models.tree import Tree

NAME = "tapwise_tree"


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
        return cls(torch.from_numpy(keys).to(device), torch.from_numpy(mask[:, None]).to(device), store)


def pad(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows padded with zeros on the left, and which entries are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    padded = np.zeros(real.shape, np.int64)
    padded[real] = np.concatenate(rows)
    return padded, real


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    blocks: Blocks | SparseBlocks | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if blocks is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)
    if isinstance(blocks, SparseBlocks):
        return blocks.attend(query, key, value, kwargs.get("scaling")), None
    (_, heads, count, width), dtype = query.shape, value.dtype
    groups, (many, _, size, _) = key.shape[1], blocks.mask.shape
    pairs = torch.stack([key[0].transpose(0, 1).to(dtype), value[0].transpose(0, 1)], 1)
    if blocks.store:
        pairs = blocks.store.append(module.layer_idx, pairs)
    key, value = pairs.index_select(0, blocks.keys.flatten()).view(many, -1, 2, groups, width).permute(2, 0, 3, 1, 4)
    # Query heads that share a key head are laid side by side as further queries, so keys are not repeated.
    query = functional.pad(query[0].transpose(0, 1).to(dtype), (0, 0, 0, 0, 0, many * size - count))
    query = query.view(many, size, heads, width).transpose(1, 2).reshape(many, groups, -1, width)
    mask = blocks.bias(heads // groups, dtype)
    output = functional.scaled_dot_product_attention(query, key, value, mask, scale=kwargs.get("scaling"))
    return output.reshape(many, heads, size, width).transpose(1, 2).reshape(1, -1, heads, width)[:, :count], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
