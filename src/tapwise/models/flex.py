"""Block-sparse attention over a prefix tree, with FlexAttention. Its backward pass exists on GPUs only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tapwise.models.checked import Checked, compiled
from tapwise.models.runs import Runs

BLOCK = 128
_SHORTEST = 1024
_LEAST_WIDTH = 16  # of a head, for the kernel


def usable(device: torch.device, text_config: Any) -> bool:
    width = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    if device.type != "cuda" or width < _LEAST_WIDTH or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _kernel() -> Callable[..., Any]:
    return compiled(flex_attention, dynamic=False)


def switch(on: bool) -> Checked:
    """Its plain twin attends run by run."""
    return Checked("FlexAttention", SparseBlocks.sparse, lambda blocks, *inputs: blocks.runs.attend(0, *inputs), on)


@dataclass(frozen=True)
class SparseBlocks:
    """The tree is padded to a power of two, so that few kernels are compiled. A padding node sees only itself."""

    table: BlockMask
    runs: Runs
    checked: Checked

    @classmethod
    def of(cls, ends: np.ndarray, device: torch.device, runs: Runs, checked: Checked) -> "SparseBlocks":
        """Whether a pair of blocks is empty, full or mixed follows from the key block's first and last `ends`."""
        length = max(_SHORTEST, 1 << (len(ends) - 1).bit_length())
        padded = torch.from_numpy(np.concatenate([ends, np.arange(len(ends), length) + 1])).to(device, torch.int32)
        earliest, latest = padded.view(-1, BLOCK).aminmax(dim=1)
        starts = torch.arange(0, length, BLOCK, device=device)
        first_query = starts[:, None]
        full = (starts < first_query) & (earliest >= first_query + BLOCK)
        mixed = (starts <= first_query) & (latest > first_query) & ~full

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < padded[key])

        table = BlockMask.from_kv_blocks(*_listed(mixed), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=sees)
        return cls(table, runs, checked)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return self.checked(self, query, key, value, scale)

    def sparse(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        count = query.shape[2]
        padding = (0, 0, 0, self.table.seq_lengths[0] - count)
        inputs = [functional.pad(one.to(value.dtype), padding).contiguous() for one in (query, key, value)]
        output = _kernel()(*inputs, block_mask=self.table, scale=scale, enable_gqa=True)
        return output[:, :, :count].transpose(1, 2).contiguous()


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns first."""
    chosen = blocks[None, None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()
