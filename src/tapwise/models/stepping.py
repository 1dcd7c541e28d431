"""Decoding from slots in steps of one fixed shape, which read nothing back and so can be a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tapwise.models.checked import Switch, require_close
from tapwise.models.delta import DeltaNet, step_rule
from tapwise.models.encoder import Encoded
from tapwise.models.sampler import Sampler
from tapwise.models.slots import Slots, States

STRETCH = 256  # steps of one shape. Then finished rows drop out, and the others get more room
_BURST = {"cpu": 1, "cuda": 8}  # tokens between two looks for finished rows, each of which waits for the device


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In fp32, as flash attention has them."""
    exact: dict[str, Any] = {"out_dtype": torch.float32} if key.is_cuda and key.dtype != torch.float32 else {}
    return torch.bmm(query.flatten(0, 1), key.flatten(0, 1).mT, **exact).float().unflatten(0, key.shape[:2])


class Rows:
    """The replies in the making. Each slot has as many seats as the fullest has rows, and is read once for them all."""

    def __init__(
        self, slots: Slots, prompts: Sequence[Encoded], states: list[States], slot_of: np.ndarray, device: torch.device
    ) -> None:
        self._slots, self._slot_of, self._device = slots, slot_of, device
        self._lengths = self._tensor(np.array([len(prompt) for prompt in prompts]))
        self.positions = self._tensor(np.array([prompts[slot].next_position for slot in slot_of]))
        self.tokens, self._place = torch.zeros_like(self.positions), self.positions.new_zeros(1)
        self._pairs: dict[int, Tensor] = {}  # by layer: [2, rows, key heads, room, width]
        self._states: States = {}
        for layer in list(states[0]):
            own = [one.pop(layer) for one in states]
            tails, last = zip(*(own[slot] for slot in slot_of), strict=True)
            self._states[layer] = torch.stack(tails), torch.stack(last)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def arrange(self, kept: np.ndarray, room: int) -> None:
        """Take a new shape: these rows, with room for so many tokens in all."""
        rows, self._room, self._slot_of = self._tensor(kept), -(-room // 8) * 8, self._slot_of[kept]
        self.tokens, self.positions = self.tokens[rows], self.positions[rows]
        for layer, pairs in self._pairs.items():
            self._pairs[layer] = functional.pad(pairs[:, rows], (0, 0, 0, self._room - pairs.shape[3]))
        for layer, (tail, state) in self._states.items():
            self._states[layer] = tail[rows], state[rows]
        (count, length), slot_of = self._slots.shape, self._slot_of
        seat_of = np.tril(slot_of[:, None] == slot_of, -1).sum(1)
        seats = np.zeros((count, seat_of.max() + 1), np.int64)  # an empty seat repeats the first row, for nothing
        seats[slot_of, seat_of] = np.arange(len(kept))
        self._seats, self._seat_of = self._tensor(seats), (self._tensor(slot_of), slice(None), self._tensor(seat_of))
        self._columns = torch.arange(-length, self._room, device=self._device)
        self._beyond = (self._columns < 0) & (self._columns + length >= self._lengths[:, None])

    def changing(self) -> list[Tensor]:
        """What a step changes, but for the keys and values that it would write again."""
        return [self.positions, self._place, *(tensor for pair in self._states.values() for tensor in pair)]

    def step(self, logits: Callable[["Rows"], Tensor]) -> Tensor:
        self._unseen = (self._beyond | (self._columns > self._place))[:, None, None]
        result = logits(self)
        self.positions.add_(1)
        self._place.add_(1)
        return result

    def _seated(self, tensor: Tensor) -> Tensor:
        """From [rows, key heads, queries, ...] to [slots, key heads, seats * queries, ...]."""
        return tensor[self._seats].transpose(1, 2).flatten(2, 3)

    def _unseated(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (self._seats.shape[1], -1))[self._seat_of]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (_, groups, count, width), (keys, values) = value.shape, self._slots.pairs[layer]
        if layer not in self._pairs:
            self._pairs[layer] = value.new_zeros(2, count, groups, self._room, width)
        own = self._pairs[layer]
        own.index_copy_(3, self._place, torch.cat([key, value]).to(own.dtype).transpose(1, 2)[:, :, :, None])
        query = query[0].transpose(0, 1).reshape(count, groups, -1, width).to(own.dtype)
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.cat([_scores(self._seated(query), keys), self._seated(_scores(query, own[0]))], -1)
            weights = (scores * (scale or width**-0.5)).masked_fill_(self._unseen, -torch.inf).softmax(-1)
            shared, private = weights.to(own.dtype).split([keys.shape[2], self._room], -1)
            output = self._unseated(shared @ values) + self._unseated(private) @ own[1]
        return output.reshape(1, count, -1, width)

    def recur(self, net: DeltaNet, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        tail, state = self._states[net.index]
        seen = torch.cat([tail, mixed[:, None]], 1)
        tail.copy_(seen[:, 1:])
        return step_rule(*net.convolve(seen.unbind(1)), decay, beta, state)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream. A first product makes that workspace."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(8, 8, device=device)
        functional.linear(square @ square, square, square[0])
    return stream


def capture(step: Callable[[], Tensor], rows: Rows) -> Callable[[], Tensor]:
    """Autocast's cached casts outlive the graph, since it lasts for one batch within that context."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(rows.tokens.device)
    # The outer context gives the stream back even if the capture fails.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        with torch.cuda.device(stream.device):
            graph.replay()
        return logits

    return replay


class Graphs(Switch):
    def __init__(self, on: bool) -> None:
        super().__init__("CUDA graphs", on)
        self._passed = False

    def quickened(self, step: Callable[[], Tensor], rows: Rows) -> Callable[[], Tensor]:
        """The step as a graph, if that works. It must have run once in this shape."""
        if self.on:
            with self.trying():
                replay = capture(step, rows)
                if not self._passed:
                    require_close([_undone(replay, rows)], [_undone(step, rows)])
                    self._passed = True
                return replay
            torch.clear_autocast_cache()  # a cast that a failed capture cached was never computed
        return step


def _undone(step: Callable[[], Tensor], rows: Rows) -> Tensor:
    """The logits of two steps, so that a replay that does not move on shows."""
    before = [tensor.clone() for tensor in rows.changing()]
    try:
        return torch.cat([step().clone() for _ in range(2)])
    finally:
        for tensor, old in zip(rows.changing(), before, strict=True):
            tensor.copy_(old)


def decode(rows: Rows, logits: Tensor, sampler: Sampler, forward: Callable[[Rows], Tensor], graphs: Graphs) -> None:
    """From each row's first logits, until the sampler has ended every row."""
    kind = logits.device.type
    numbers = live = np.arange(len(logits))  # the unfinished rows: in the sampler, and in the present shape
    steps = start = end = 0
    step: Callable[[], Tensor] | None = None

    def eager() -> Tensor:
        return rows.step(forward)

    def feed(tokens: Tensor, places: Tensor) -> Tensor:
        nonlocal step, steps
        rows.tokens.index_copy_(0, places, tokens)
        steps += 1
        if step is None and steps > start + 1:
            step = graphs.quickened(eager, rows)
        return (step or eager)()

    while True:
        count = min(_BURST[kind], end - steps + 1, sampler.limit - steps)
        tokens, going = sampler.burst(logits, live, numbers, count, feed)
        if not going.any():
            return
        tokens, live, numbers = tokens[torch.from_numpy(going)], live[going], numbers[going]
        if steps == end or (kind == "cpu" and 4 * len(live) <= 3 * len(rows.tokens)):
            start, end, step = steps, min(steps + STRETCH, sampler.limit), None
            rows.arrange(live, end + 1)  # the check of a graph may look one step further
            live = np.arange(len(live))
        logits = feed(tokens, torch.from_numpy(live).to(tokens.device))
