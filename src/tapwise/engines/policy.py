"""The model in training, sampled by a server from the learner's own token ids."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence

import numpy as np

from tapwise.core import ConfigError, Reply, Screenshot
from tapwise.core.types import Generation, Turn
from tapwise.dialects import Dialect
from tapwise.engines.api import Request, Sampled
from tapwise.models.cache import SizedCache
from tapwise.models.encoder import Encoded, Encoder
from tapwise.models.vlm import Vlm
from tapwise.policies.local import LocalPolicy, fitted_prompt
from tapwise.policies.served import at_once, data_url

Sample = Callable[[Request, Hashable], Awaitable[tuple[Sampled, int]]]
_CACHE_BYTES, _SMALL_PIXELS = 256 << 20, 1 << 17


class DataUrls:
    """A screenshot comes again in a group's other rollouts and in the history, and is encoded once."""

    def __init__(self) -> None:
        self._done: SizedCache[str] = SizedCache(_CACHE_BYTES)
        self._running: dict[str, asyncio.Task[str]] = {}

    async def get(self, screenshot: Screenshot, large: bool) -> str:
        digest = await asyncio.to_thread(lambda: screenshot.digest) if large else screenshot.digest
        if url := self._done.get(digest):
            return url
        if digest not in self._running:
            self._running[digest] = asyncio.create_task(self._encode(screenshot, large))
        return await asyncio.shield(self._running[digest])

    async def _encode(self, screenshot: Screenshot, large: bool) -> str:
        try:
            url = await asyncio.to_thread(data_url, screenshot) if large else data_url(screenshot)
        finally:
            del self._running[screenshot.digest]
        self._done.put(screenshot.digest, url, len(url))
        return url


def _collapsed(encoder: Encoder, encoded: Encoded) -> list[int]:
    """The ids as the chat template writes them, with one image token for each image."""
    keys, token, ids = encoded.keys, encoder.images.token_id, []
    for screenshot in encoded.images:
        layout = encoder.images.layout(screenshot).ids
        start = int(np.argmax(keys < 0)) - layout.index(token)
        ids += [*keys[:start].tolist(), token]
        keys = keys[start + len(layout) :]
    return ids + keys.tolist()


def _difference(encoder: Encoder, ours: list[int], theirs: list[int]) -> str:
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))
    lines = [f"the server's prompt differs from the learner's at token {at}:"]
    for name, ids in (("learner", ours), ("server", theirs)):
        near = ids[max(0, at - 3) : at + 4]
        known = [i for i in near if isinstance(i, int) and 0 <= i < len(encoder.tokenizer)]
        counts = f"{len(ids)} tokens, {ids.count(encoder.images.token_id)} of images"
        lines.append(f"  {name}: {counts}; there {near} {encoder.tokenizer.decode(known)!r}")
    return "\n".join([*lines, "The server must have the model's own processor files, and no pixel limits of its own"])


class RemotePolicy(LocalPolicy):
    batched = False

    def __init__(self, vlm: Vlm, dialect: Dialect, temperature: float, sample: Sample, urls: DataUrls) -> None:
        super().__init__(vlm, dialect, temperature)
        self._sample, self._urls = sample, urls
        self._vocabulary: int = vlm.model.config.get_text_config().vocab_size

    async def act(self, turns: Sequence[Turn]) -> list[Reply | None]:
        return await at_once(self._reply, turns)

    async def _reply(self, turn: Turn) -> Reply | None:
        encoder, settings = self._vlm.encoder, self._vlm.settings
        prompt = fitted_prompt(self._vlm, self.dialect, turn)
        if encoder.length(prompt) > settings.max_prompt_tokens:
            return None
        width, height = turn.observation.screenshot.size
        screenshots = [part for message in prompt for part in message.parts if isinstance(part, Screenshot)]
        images = [await self._urls.get(screenshot, width * height > _SMALL_PIXELS) for screenshot in screenshots]
        encoded, limit = encoder.encode(prompt), settings.max_reply_tokens
        ids, seed = _collapsed(encoder, encoded), turn.seed % 2**63
        request = Request(
            ids, images, float(self._temperature), seed, limit, sorted(encoder.stop_ids), self._vocabulary
        )
        sampled, version = await self._sample(request, turn.task or turn.observation.goal)
        if sampled.prompt_ids != (ours := encoder.ids(encoded.keys).tolist()):
            raise ConfigError(_difference(encoder, ours, sampled.prompt_ids))
        return self._parsed(turn, Generation(prompt, tuple(sampled.tokens), tuple(sampled.logprobs), version))
