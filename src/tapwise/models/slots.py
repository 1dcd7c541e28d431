"""The sampler's cache: a slot of keys and values for each distinct prompt of a batch.

The next batch starts from it, so while an episode's prompt only grows, each step computes just what is new.
A prompt is cut into pieces, before its first image and after each image. Only whole pieces are shared and kept,
since a delta net can go on only from a saved state, and a chat template may rewrite the text after the last image.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tapwise.core import Screenshot
from tapwise.models.delta import DeltaNet
from tapwise.models.encoder import Encoded
from tapwise.models.runs import attend_last

PASS_TOKENS = 4096  # new tokens in one forward pass. A longer piece goes alone
_ALIGNMENT = 64

States = dict[int, tuple[Tensor, Tensor]]  # by layer: the convolution's last inputs, and the rule's state


@dataclass
class Piece:
    prompt: Encoded
    start: int
    end: int
    images: tuple[Screenshot, ...]
    before: bytes  # the prompt's keys up to `start`,
    prefix: bytes  # and up to `end`
    slots: list[int] = field(default_factory=list)


def _pieces(prompt: Encoded, image_tokens: Callable[[Screenshot], int]) -> list[Piece]:
    places, data = np.flatnonzero(prompt.keys < 0), prompt.keys.tobytes()
    ends = places[np.cumsum([image_tokens(image) for image in prompt.images], dtype=int) - 1] + 1
    images = {end: (image,) for end, image in zip(ends.tolist(), prompt.images, strict=True)}
    cuts, size = sorted({0, *places[:1].tolist(), *images, len(prompt)}), prompt.keys.itemsize
    return [Piece(prompt, a, b, images.get(b, ()), data[: a * size], data[: b * size]) for a, b in pairwise(cuts)]


def _passes(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    for piece in pieces:
        if batch and sum(one.end - one.start for one in (*batch, piece)) > PASS_TOKENS:
            yield batch
            batch = []
        batch.append(piece)
    yield batch


class Slots:
    def __init__(self, recurrent: bool, image_tokens: Callable[[Screenshot], int]) -> None:
        self._recurrent, self._image_tokens = recurrent, image_tokens
        self.pairs: dict[int, Tensor] = {}  # by layer: [2, slots, key heads, length, width]
        self.shape = 0, 0  # slots and length
        self._known: dict[bytes, tuple[int, States]] = {}  # by prefix: a slot that holds it, and the states after it

    def clear(self) -> None:
        self.pairs, self._known = {}, {}

    def fill(self, prompts: Sequence[Encoded], run: Callable[["Prefill"], Tensor]) -> tuple[Tensor, list[States]]:
        """Slot i comes to hold prompt i. Returns the last hidden state and the delta nets' states after each."""
        chains = [_pieces(prompt, self._image_tokens) for prompt in prompts]
        # A state weighs as much as a thousand keys, so only those before the first image and after the last are kept.
        kept = {
            piece.prefix: slot
            for slot, (*chain, _) in enumerate(chains)
            for piece in (chain[:1] + chain[-1:] if self._recurrent else chain)
        }
        rounds, states = self._reuse(chains)
        last, hidden = [chain[-1].prefix for chain in chains], dict[bytes, Tensor]()
        for pieces in rounds:
            wanted = {*kept, *last, *(piece.before for piece in pieces)}
            states = {prefix: own for prefix, own in states.items() if prefix in wanted}
            for batch in _passes(pieces):
                prefill = Prefill(self, batch, states)
                ends = np.cumsum(prefill.sizes) - 1
                hidden.update(zip((piece.prefix for piece in batch), run(prefill)[ends.tolist()], strict=True))
        self._known = {p: (slot, states.get(p, {})) for p, slot in kept.items() if p in states or not self._recurrent}
        return torch.stack([hidden[prefix] for prefix in last]), [dict(states[prefix]) for prefix in last]

    def _reuse(self, chains: list[list[Piece]]) -> tuple[list[list[Piece]], dict[bytes, States]]:
        """Start each slot from the old one with the longest prefix. Returns what is missing, parents first."""
        known, self._known = self._known, {}  # a failure on the way leaves nothing known
        rounds, sources = defaultdict[int, dict[bytes, Piece]](dict), []
        for slot, chain in enumerate(chains):
            first = max((i for i, piece in enumerate(chain) if piece.before in known), default=0)
            sources.append(known[chain[first].before][0] if first else 0)
            for number, piece in enumerate(chain[first:]):
                rounds[number].setdefault(piece.prefix, piece).slots.append(slot)
        length = -(-max(chain[-1].end for chain in chains) // _ALIGNMENT) * _ALIGNMENT
        self.shape = len(chains), length
        if not any(piece.start for piece in rounds[0].values()):
            self.pairs = {}
        for layer in self.pairs:  # one at a time, so that the old and the new are never both whole
            old = self.pairs[layer][:, sources, :, :length]
            self.pairs[layer] = functional.pad(old, (0, 0, 0, length - old.shape[3]))
        return [list(pieces.values()) for pieces in rounds.values()], {p: own for p, (_, own) in known.items()}


class Prefill:
    """One forward pass over pieces, end to end. Each is written to all the slots that share it."""

    def __init__(self, slots: Slots, pieces: list[Piece], states: dict[bytes, States]) -> None:
        self._slots, self.pieces, self._states = slots, pieces, states
        self.sizes = [piece.end - piece.start for piece in pieces]
        states.update({piece.prefix: {} for piece in pieces})

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (count, length), (_, groups, _, width) = self._slots.shape, value.shape
        if layer not in self._slots.pairs:
            self._slots.pairs[layer] = value.new_zeros(2, count, groups, length, width)
        pairs, outputs = self._slots.pairs[layer], []
        queries, news = (one.to(value.dtype).split(self.sizes, 2) for one in (query, torch.cat([key, value])))
        for piece, own, new in zip(self.pieces, queries, news, strict=True):
            for slot in piece.slots:
                pairs[:, slot, :, piece.start : piece.end] = new
            outputs.append(attend_last(own, pairs[:, piece.slots[0], :, : piece.end], scale))
        return torch.cat(outputs, 2).transpose(1, 2)

    def recur(self, net: DeltaNet, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        outputs, empty = [], (mixed.new_zeros(net.reach, mixed.shape[1]), decay.new_zeros(net.state_shape))
        for piece, new, *gates in zip(self.pieces, *(x.split(self.sizes) for x in (mixed, decay, beta)), strict=True):
            tail, state = self._states[piece.before][net.index] if piece.start else empty
            seen = torch.cat([tail, new])
            inputs = net.convolve([seen[i : i + len(new)] for i in range(net.reach + 1)])
            output, state = net.rule(*(one[None] for one in (*inputs, *gates, state)))
            self._states[piece.prefix][net.index] = seen[len(new) :].clone(), state[0]
            outputs.append(output[0])
        return torch.cat(outputs)
