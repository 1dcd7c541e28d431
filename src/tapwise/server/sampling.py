"""One reply in the making, and a sampler for a batch of replies that each have their own options."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapwise.models.encoder import Encoded
from tapwise.models.sampler import Sampler
from tapwise.server.errors import RequestError

LOGPROB_FLOOR = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Options:
    temperature: float
    limit: int
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    top: int = 0  # how many of the likeliest tokens to report at each place
    adapter: str | None = None
    stream: bool = False


@dataclass(eq=False)
class Job:
    """The model's thread fills it in, and sets `changed` at its end or, for a stream, at each token."""

    encode: Callable[[], Encoded]
    options: Options
    seed: int
    changed: asyncio.Event
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    prompt_ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # with the token that ended the reply, as both engines give them
    logprobs: list[float] = field(default_factory=list)
    tops: list[list[tuple[int, float]]] = field(default_factory=list)
    version: str = ""
    matched: int | str | None = None  # the stop token or string
    error: RequestError | None = None
    aborted: bool = False
    finish: str | None = None  # stop, length, abort or error

    def tell(self, finish: str | None = None, error: RequestError | None = None) -> None:
        self.error, self.finish = error, finish
        if finish or self.options.stream:
            self.loop.call_soon_threadsafe(self.changed.set)

    def spans(self) -> list[dict[str, Any]]:
        """Weights change only between batches, so there is one."""
        return [{"version": self.version, "start": 0, "end": len(self.tokens)}]

    def text(self, tokenizer: Any, skip_special: bool) -> str:
        """Without what stopped it."""
        tokens = [token for token in self.tokens[:] if token not in self.options.stop_ids]
        text = tokenizer.decode(tokens, skip_special_tokens=skip_special)
        return text[: min((text.find(stop) for stop in self.options.stop if stop in text), default=None)]


class JobSampler(Sampler):
    """Leaves the draws to a plain sampler for each temperature, so that a seed means what it does locally."""

    def __init__(self, jobs: Sequence[Job], tokenizer: Any) -> None:
        self._jobs, self._tokenizer = jobs, tokenizer
        self.limit = max(job.options.limit for job in jobs)
        self._temperatures = np.array([job.options.temperature for job in jobs])
        seeds = [job.seed for job in jobs]
        self._samplers = {t: Sampler(seeds, t, self.limit, frozenset()) for t in set(self._temperatures.tolist())}

    def choose(self, logits: Tensor, branch: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.zeros(len(rows), np.int64)
        for temperature, sampler in self._samplers.items():
            if (own := self._temperatures[rows] == temperature).any():
                tokens[own] = sampler.choose(logits, branch[own], rows[own])[0]
        going = [self._report(row, logits, at) for row, at in zip(rows.tolist(), branch.tolist(), strict=True)]
        return tokens, np.array(going, bool)

    def burst(
        self, logits: Tensor, branch: np.ndarray, rows: np.ndarray, count: int, feed: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, np.ndarray]:
        """One token at a time, for streams and stop strings."""
        tokens, going = self.choose(logits, branch, rows)
        return torch.from_numpy(tokens).to(logits.device), going

    def _report(self, row: int, logits: Tensor, at: int) -> bool:
        job = self._jobs[row]
        options, sampler, top = job.options, self._samplers[job.options.temperature], []
        if options.top:
            values, ids = (logits[at].float() / (options.temperature or 1)).log_softmax(-1).topk(options.top)
            top = list(zip(ids.tolist(), values.clamp(min=LOGPROB_FLOOR).tolist(), strict=True))
        job.tops.append(top)
        job.logprobs.append(max(sampler.logprobs[row][-1], LOGPROB_FLOOR))
        job.tokens.append(token := sampler.tokens[row][-1])  # last, since a stream reads as far as the tokens go
        if token in options.stop_ids:
            job.matched = token
        elif options.stop:
            reach = 4 * max(map(len, options.stop)) + 1  # a character is at most four tokens
            tail = self._tokenizer.decode(job.tokens[-reach:])
            job.matched = next((stop for stop in options.stop if stop in tail), None)
        if job.matched is not None:
            job.tell("stop")
        else:
            job.tell("length" if len(job.tokens) >= options.limit else "abort" if job.aborted else None)
        return not job.finish
