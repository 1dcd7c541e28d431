"""The prefix tree: many token sequences as one, in which each distinct prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tapwise.core import Screenshot
from tapwise.models.encoder import Encoded, image_key

_WORTH_MOVING = 640  # tokens


def _in_order(sequences: Sequence[Encoded]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, and how many leading tokens it shares with the one before."""
    previous = np.empty(0, np.int64)
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].keys.tobytes()):
        keys = sequences[i].keys
        length = min(len(keys), len(previous))
        differs = np.flatnonzero(keys[:length] != previous[:length])
        yield i, int(differs[0]) if len(differs) else length
        previous = keys


def size(sequences: Sequence[Encoded]) -> int:
    """How many tokens their tree holds."""
    return sum(len(sequences[i]) - shared for i, shared in _in_order(sequences))


def split(sequences: Sequence[Encoded], budget: int) -> list[list[int]]:
    """Indices in batches whose trees hold at most `budget` tokens. A longer sequence is a batch with its duplicates."""
    batches: list[list[int]] = []
    used, shares = 0, dict[int, int]()
    for i, shared in _in_order(sequences):
        new, shares[i] = len(sequences[i]) - shared, shared
        if not batches or (new and used + new > budget):
            batches.append(_take_kin(batches[-1], shares, shared) if batches else [])
            if (used := size([sequences[j] for j in (*batches[-1], i)]) - new) + new > budget and batches[-1]:
                batches[-2] += batches[-1]
                batches[-1], used = [], shared
        batches[-1].append(i)
        used += new
    return batches


def _take_kin(batch: list[int], shares: dict[int, int], shared: int) -> list[int]:
    """Remove the batch's last sequences, if cutting before them computes far fewer tokens twice than cutting after."""
    cut = min(range(len(batch) - 1, 0, -1), key=lambda place: shares[batch[place]], default=0)
    if not cut or shared - shares[batch[cut]] < _WORTH_MOVING:
        return []
    kin, batch[cut:] = batch[cut:], []
    return kin


@dataclass(frozen=True)
class Tree:
    """Nodes are in depth-first order, so node j is node i or an ancestor of it exactly if j <= i < ends[j]."""

    keys: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    paths: list[np.ndarray]  # each sequence's nodes
    images: list[Screenshot]  # distinct
    image_of: np.ndarray  # for each image node, in order: which image,
    offset_in: np.ndarray  # and which of that image's tokens

    @classmethod
    def of(cls, sequences: Sequence[Encoded]) -> "Tree":
        keys, positions, offsets = [], [], []
        paths = [np.empty(0, np.int64)] * len(sequences)
        ends = np.zeros(sum(map(len, sequences)), np.int64)
        images: dict[int, Screenshot] = {}
        path, count = paths[0], 0
        for i, shared in _in_order(sequences):
            sequence = sequences[i]
            path = paths[i] = np.concatenate([path[:shared], np.arange(count, count + len(sequence) - shared)])
            count += len(sequence) - shared
            ends[path] = count
            new = sequence.keys[shared:]
            keys.append(new)
            positions.append(sequence.positions[:, shared:])
            if (new < 0).any():
                offsets.append(_image_offsets(sequence)[shared:][new < 0])
                images |= {image_key(image): image for image in sequence.images}
        all_keys = np.concatenate(keys)
        distinct, image_of = np.unique(all_keys[all_keys < 0], return_inverse=True)
        offset_in = np.concatenate(offsets) if offsets else image_of
        shots = [images[key] for key in distinct.tolist()]
        return cls(all_keys, np.concatenate(positions, 1), ends[:count], paths, shots, image_of, offset_in)


def _image_offsets(sequence: Encoded) -> np.ndarray:
    offsets = np.zeros(len(sequence), np.int64)
    for image in set(sequence.images):
        places = np.flatnonzero(sequence.keys == image_key(image))
        offsets[places] = np.arange(len(places)) % (len(places) // sequence.images.count(image))
    return offsets
