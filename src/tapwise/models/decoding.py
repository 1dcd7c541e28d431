"""Attention for one step of sampling, in which rows that share a prompt read its keys and values together."""

import numpy as np

from tapwise.models.attention import pad

_SHORTEST = 192  # below this many tokens in a row, planning costs about as much as it saves
_GATHER_COST = 12  # of fetching a key, in queries that attend to it
_SIZES = (1, 2, 4, 8, 16, 32)


def step_blocks(paths: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Blocks.keys` and `Blocks.mask` for one query at the end of each of `paths`, which are padded on the left.

    Neighbouring rows form a block that gathers each of their nodes once. Its size is the cheapest of `_SIZES`.
    """
    count, depth = paths.shape
    if depth < _SHORTEST:
        return paths, real[:, None, None]
    lengths, columns = real.sum(1), np.arange(depth)
    nodes = np.take_along_axis(paths, (columns - lengths[:, None]) % depth, 1)  # padded on the right
    inside = columns < lengths[:, None]
    common = ((nodes == np.roll(nodes, 1, 0)) & inside & np.roll(inside, 1, 0)).sum(1)  # with the row before

    def known(size: int) -> np.ndarray:
        """How many of each row's nodes its block holds already."""
        return np.where(np.arange(count) % size, common, 0)

    def cost(size: int) -> int:
        widths = np.add.reduceat(lengths - known(size), np.arange(0, count, size))
        return len(widths) * widths.max() * (_GATHER_COST + size)

    size = min((min(size, count) for size in _SIZES), key=cost)
    new = inside & (columns >= known(size)[:, None])
    starts = range(0, count, size)
    keys, held = pad([nodes[start : start + size][new[start : start + size]] for start in starts])
    mask = np.zeros((len(keys), 1, size, keys.shape[1]), bool)
    for block, start in enumerate(starts):
        own, seen = new[start : start + size], inside[start : start + size]
        # A node's place among the block's keys is that of the latest new node in its column.
        places = np.maximum.accumulate(own.cumsum().reshape(own.shape) * own) - 1 + held[block].argmax()
        mask[block, 0, seen.nonzero()[0], places[seen]] = True
        mask[block, 0, len(own) :, -1] = True  # a padding query must see something
    return keys, mask
