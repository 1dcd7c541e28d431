"""What the three generating routes share: their options, and the way from a request to its finished jobs."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tapwise.core import Screenshot
from tapwise.models.encoder import Encoded
from tapwise.server.errors import RequestError
from tapwise.server.inputs import encode_ids, too_long
from tapwise.server.model import ServedModel
from tapwise.server.sampling import Job, Options
from tapwise.server.worker import Worker

Name = Annotated[str, Field(min_length=1, max_length=4096)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Limit = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]

# Options that the sampler lacks, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["top_p", "repetition_penalty", "best_of"], (1,)),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "min_tokens", "min_new_tokens"], (0,)),
    **dict.fromkeys(["ignore_eos", "include_stop_str_in_output", "no_stop_trim", "stream", "store"], (False,)),
    "top_k": (-1, 0),
    "logit_bias": ({},),
    "logprob_start_len": (-1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none",),
    "tools": ([],),
}
_GREEDY_BELOW = 1e-5


class Body(BaseModel):
    """A null is a field left out. An unknown field is refused unless its value changes nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _honoured(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        for key, value in given.items():
            if key not in cls.model_fields and value not in (neutral := _NEUTRAL.get(key, ())):
                other = f" other than {neutral[0]}" if neutral else ""
                raise RequestError(f"This server does not support {key!r:.60}{other}", param=ascii(key)[1:-1][:60])
        return given


class Sampling(Body):
    temperature: float = Field(default=1, ge=0, le=100)
    n: int = Field(default=1, ge=1, le=128)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=256)
    skip_special_tokens: bool = False

    def options(self, model: ServedModel, limit: int | None, **others: Any) -> Options:
        most = model.vlm.settings.max_reply_tokens
        if limit and limit > most:
            raise RequestError(f"A reply of {limit} tokens is over the server's --max-reply-tokens, {most}")
        model.adapter(others.get("adapter"))
        return Options(
            self.temperature if self.temperature >= _GREEDY_BELOW else 0,
            limit or most,
            (self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            model.vlm.encoder.stop_ids.union(self.stop_token_ids),
            **others,
        )


def from_ids(model: ServedModel, ids: Sequence[int], images: Sequence[Screenshot]) -> Callable[[], Encoded]:
    vlm = model.vlm
    if len(ids) > vlm.settings.max_prompt_tokens:
        raise too_long(len(ids), vlm.settings.max_prompt_tokens)
    if min(ids) < 0 or max(ids) >= vlm.model.get_input_embeddings().num_embeddings:
        raise RequestError("A token id is out of the vocabulary")
    return partial(encode_ids, vlm.encoder, ids, images)


async def ask(worker: Worker, encode: Callable[[], Encoded], options: Options, n: int, seed: int | None) -> list[Job]:
    """The finished jobs or, for a stream, jobs that have begun. Choice i draws from seed + i, as in vLLM."""
    first, changed, once = secrets.randbits(63) if seed is None else seed, asyncio.Event(), cache(encode)
    jobs = [Job(once, options, (first + i) % 2**64, changed) for i in range(n)]
    worker.submit(jobs)
    try:
        while not all(job.finish or (options.stream and job.tokens) for job in jobs):
            await changed.wait()
            changed.clear()
        for job in jobs:
            if job.error:
                raise job.error
    except BaseException:
        worker.abort(jobs)
        raise
    return jobs


def usage(jobs: Sequence[Job]) -> dict[str, int]:
    prompt, completion = len(jobs[0].prompt_ids), sum(len(job.tokens) for job in jobs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
