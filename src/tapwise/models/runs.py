"""A prefix tree as runs of tokens without a branch: how delta nets take it, and attention where it is deep."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from tapwise.models.attention import pad
from tapwise.models.delta import CHUNK, DeltaNet
from tapwise.models.tree import Tree


def attend_last(query: Tensor, pair: Tensor, scale: float | None) -> Tensor:
    """Causal attention for a sequence's last tokens, given its keys and values as [2, key heads, tokens, width]."""
    (key, value), count, length = pair.split(1), query.shape[2], pair.shape[2]
    if count == length:
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    if query.is_cuda:  # flash attention needs no mask for it
        mask: Tensor = causal_lower_right(count, length)
    else:
        mask = query.new_full((count, length), -torch.inf).triu_(length - count + 1)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


@dataclass(frozen=True)
class _Run:
    nodes: np.ndarray
    parent: int  # the run that it goes on from, or -1
    level: int


class Runs:
    """A stretch between two branches that is shorter than a chunk is no run: each run below it starts with it instead.

    So replies that share their first tokens add no level, and a node that several runs hold is read from the last.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._device, self._count = device, len(tree.keys)
        self._parents = np.full(self._count + 1, self._count)  # a root's is an extra node, of zeros
        for path in tree.paths:
            self._parents[path[1:]] = path[:-1]
        self.runs: list[_Run] = []
        # By a stretch's last node: the last run above, and the nodes since then.
        after = {self._count: (-1, np.empty(0, np.int64))}
        starts = np.flatnonzero(np.diff(tree.ends, prepend=0))
        for start, end in zip(starts, [*starts[1:], self._count], strict=True):
            parent, waiting = after[self._parents[start]]
            nodes = np.concatenate([waiting, np.arange(start, end)])
            if len(nodes) >= CHUNK or tree.ends[start] == end:
                self.runs.append(_Run(nodes, parent, self.runs[parent].level + 1 if parent >= 0 else 0))
                parent, nodes = len(self.runs) - 1, nodes[:0]
            after[end - 1] = parent, nodes

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _places(self, nodes: np.ndarray) -> Tensor:
        places = np.zeros(self._count + 1, np.int64)
        places[nodes] = np.arange(len(nodes))
        return self._tensor(places[:-1])

    @cached_property
    def _order(self) -> tuple[Tensor, Tensor]:
        """The runs' nodes end to end, and where each node is among them."""
        nodes = np.concatenate([run.nodes for run in self.runs])
        return self._tensor(nodes), self._places(nodes)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        (nodes, places), sizes = self._order, [len(run.nodes) for run in self.runs]
        queries, pairs = (
            tensor.to(value.dtype).index_select(2, nodes).split(sizes, 2) for tensor in (query, torch.cat([key, value]))
        )
        seen, outputs = list[Tensor](), []
        for run, own, pair in zip(self.runs, queries, pairs, strict=True):
            seen.append(torch.cat([seen[run.parent], pair], 2) if run.parent >= 0 else pair)
            outputs.append(attend_last(own, seen[-1], scale).transpose(1, 2))
        return torch.cat(outputs, 1).index_select(1, places)

    @cached_property
    def _calls(self) -> tuple[list[list[int]], list[int], Tensor, Tensor]:
        """Runs of one level and of like length go through the rule together, padded on the left."""
        alike = defaultdict(list)
        for index, run in enumerate(self.runs):
            alike[run.level, ((len(run.nodes) - 1) // CHUNK).bit_length()].append(index)
        calls = [alike[kind] for kind in sorted(alike)]
        tables = [np.where(real, n, self._count) for n, real in (pad([self.runs[i].nodes for i in c]) for c in calls)]
        nodes = np.concatenate([table.ravel() for table in tables])
        return calls, [table.size for table in tables], self._tensor(nodes), self._places(nodes)

    @cached_property
    def _above(self) -> Tensor:
        return self._tensor(self._parents)

    def recur(self, net: DeltaNet, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """The convolution needs no state: each node gathers its ancestors. The rule's states stay in the graph."""
        calls, sizes, nodes, places = self._calls
        mixed, decay, beta = (functional.pad(one, (0, 0, 0, 1)) for one in (mixed, decay, beta))
        windows = [nodes]
        for _ in range(net.reach):
            windows.insert(0, self._above[windows[0]])
        inputs = *net.convolve([mixed.index_select(0, window) for window in windows]), decay[nodes], beta[nodes]
        states, outputs = {-1: decay.new_zeros(net.state_shape)}, []
        for call, *own in zip(calls, *(one.split(sizes) for one in inputs), strict=True):
            first = torch.stack([states[self.runs[index].parent] for index in call])
            output, last = net.rule(*(one.unflatten(0, (len(call), -1)) for one in own), first)
            states.update(zip(call, last.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, places)
