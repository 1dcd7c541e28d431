"""Chooses tokens. Each row draws from its own seed, so its reply does not depend on what it is batched with."""

from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor


def token_logprobs(logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """log softmax(logits[rows[i]] / temperature)[tokens[i]], in fp32."""
    logprobs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    return logprobs.flatten().index_select(0, rows * logits.shape[-1] + tokens)


class Sampler:
    """Collects each row's tokens and their log-probabilities. Temperature 0 is greedy."""

    def __init__(self, seeds: Sequence[int], temperature: float, limit: int, stop_ids: frozenset[int]) -> None:
        self._temperature, self.limit, self.stop_ids = temperature, limit, stop_ids
        self._randoms = [Random(seed) for seed in seeds]
        self.tokens: list[list[int]] = [[] for _ in seeds]
        self.logprobs: list[list[float]] = [[] for _ in seeds]

    def choose(self, logits: Tensor, branch: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Row `rows[i]` draws from `logits[branch[i]]`. Returns the tokens, and which rows go on."""
        logprobs = (logits.float() / (self._temperature or 1)).log_softmax(-1)[
            torch.from_numpy(branch).to(logits.device)
        ]
        if self._temperature:
            totals = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = totals.new_tensor([self._randoms[row].random() for row in rows])[:, None] * totals[:, -1:]
            tokens = torch.searchsorted(totals, draws, right=True).clamp(max=logits.shape[-1] - 1)
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        chosen, values = tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
        going = []
        for row, token, value in zip(rows.tolist(), chosen, values, strict=True):
            self.tokens[row].append(token)
            self.logprobs[row].append(value)
            going.append(token not in self.stop_ids and len(self.tokens[row]) < self.limit)
        return np.array(chosen), np.array(going)
