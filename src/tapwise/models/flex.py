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

from tapwise.core import ConfigError

BLOCK = 128
_ADVICE = "It needs a C compiler and Python's headers. Or set model.flex_attention = false"
_SHORTEST = 1024
_LEAST_WIDTH = 16  # of a head, for the kernel
_KERNELS = 64  # one for each padded length, precision and gradient mode


def usable(device: torch.device, text_config: Any) -> bool:
    width = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    if device.type != "cuda" or width < _LEAST_WIDTH or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _kernel() -> Callable[..., Any]:
    # Without `fullgraph`, a failure to compile would fall back in silence to the whole square of scores.
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False, "recompile_limit": _KERNELS}
    return torch.compile(flex_attention, **options)


@dataclass(frozen=True)
class SparseBlocks:
    """The tree is padded to a power of two, so that few kernels are compiled. A padding node sees only itself."""

    table: BlockMask
    mask: Tensor  # never read

    @classmethod
    def of(cls, ends: np.ndarray, device: torch.device) -> "SparseBlocks":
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
        return cls(table, torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, nodes, width] to [1, nodes, heads, width]."""
        count = query.shape[2]
        padding = (0, 0, 0, self.table.seq_lengths[0] - count)
        inputs = [functional.pad(one.to(value.dtype), padding).contiguous() for one in (query, key, value)]
        kernel = _kernel()
        try:
            output = kernel(*inputs, block_mask=self.table, scale=scale, enable_gqa=True)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise ConfigError(f"FlexAttention did not compile: {error!s:.300}\n{_ADVICE}") from None
        return output[:, :, :count].transpose(1, 2).contiguous()


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns first."""
    chosen = blocks[None, None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()
