"""Turns prompts and replies into token ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from tapwise.core import ConfigError, Screenshot
from tapwise.core.thinking import CLOSE, OPEN, split_thought, template_arguments, with_block, without_block
from tapwise.core.types import Prompt
from tapwise.models.folders import chat_template
from tapwise.models.images import ImageReader
from tapwise.models.templates import mended

_Outline = tuple[tuple[str, tuple[str | None, ...]], ...]  # a prompt with None for each image
_ASKED: _Outline = (("user", ("?",)),)


def image_key(screenshot: Screenshot) -> int:
    return -1 - int(screenshot.digest[:15], 16)


@dataclass(frozen=True)
class Encoded:
    """A token sequence. An image's placeholders hold its negative key, so equal prefixes mean equal inputs."""

    keys: np.ndarray  # [length]
    positions: np.ndarray  # [3, length]: time, row and column for M-RoPE; all equal for text
    images: tuple[Screenshot, ...]
    next_position: int

    def __len__(self) -> int:
        return len(self.keys)

    def extended(self, tokens: Sequence[int]) -> "Encoded":
        end = self.next_position + len(tokens)
        positions = np.concatenate([self.positions, _text_positions(self.next_position, end)], 1)
        return Encoded(np.concatenate([self.keys, np.array(tokens, np.int64)]), positions, self.images, end)


@lru_cache(4096)
def _text_positions(start: int, end: int) -> np.ndarray:
    return np.broadcast_to(np.arange(start, end), (3, end - start))


class Encoder:
    def __init__(self, folder: Path, model: Any, tile_pixels: int | None = None) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
            self.images = ImageReader(folder, model.config, tile_pixels)
            self.tokenizer.chat_template = chat_template(folder) or self.tokenizer.chat_template
        except (OSError, ValueError, KeyError, ImportError) as error:
            raise ConfigError(
                f"cannot load the tokenizer and processor of {folder}: {str(error).strip():.300}"
            ) from None
        if self.images.token_id not in self.tokenizer.added_tokens_decoder:
            raise ConfigError(f"{folder} has no tokenizer that knows the model's image token")
        if not self.tokenizer.chat_template:
            raise ConfigError(f"{folder} has no chat template")
        self.tokenizer.chat_template = mended(self.tokenizer.get_chat_template())
        media = [self.images.token_id, getattr(model.config, "video_token_id", None)]
        special = {i: t.content for i, t in self.tokenizer.added_tokens_decoder.items() if t.special or i in media}
        self._special = re.compile("|".join(re.escape(text) for text in special.values() if text not in (OPEN, CLOSE)))
        self._segments = lru_cache(4096)(self._tokenize)
        self._segment = lru_cache(1024)(lambda text: np.array(self._ids(text), np.int64))

        if len(self._tokenize((("user", ("?", None)),), None)) != 2:
            raise ConfigError(f"the chat template of {folder} does not write one image token for an image")
        self._openings = {switch: self._render(_ASKED, True, switch) for switch in (None, True, False)}
        # The template shows which token closes a reply.
        self._after = self._render((*_ASKED, ("assistant", ("\0",))), False, None).partition("\0")[2]
        self.end_id: int = next((i for i in self._ids(self._after) if i in special), self.tokenizer.eos_token_id)
        eos = model.generation_config.eos_token_id
        # A sampled image or video token ends the reply too, so it is never fed back as if it stood for pixels.
        ends = [self.end_id, *(eos if isinstance(eos, list) else [eos]), *media]
        self.stop_ids = frozenset(i for i in ends if i is not None)

    def _parts(self, prompt: Prompt) -> tuple[list[np.ndarray], tuple[Screenshot, ...]]:
        outline = tuple((m.role, tuple(p if isinstance(p, str) else None for p in m.parts)) for m in prompt)
        images = tuple(p for m in prompt for p in m.parts if isinstance(p, Screenshot))
        return self._segments(outline, prompt[-1].thinking), images

    def length(self, prompt: Prompt) -> int:
        """How many tokens `encode` would give, without decoding the screenshots."""
        texts, images = self._parts(prompt)
        return sum(map(len, texts)) + sum(len(self.images.layout(image).ids) for image in images)

    def encode(self, prompt: Prompt) -> Encoded:
        (first, *rest), images = self._parts(prompt)
        keys, positions, at = [first], [_text_positions(0, len(first))], len(first)
        for screenshot, text in zip(images, rest, strict=True):
            image = self.images.layout(screenshot)
            ids = np.array(image.ids)
            keys += [np.where(ids == self.images.token_id, image_key(screenshot), ids), text]
            if image.grid:
                positions.append(np.indices((1, *image.grid)).reshape(3, -1) + at)
                at += max(image.grid)
            else:
                positions.append(_text_positions(at, at + len(ids)))
                at += len(ids)
            positions.append(_text_positions(at, at + len(text)))
            at += len(text)
        return Encoded(np.concatenate(keys), np.concatenate(positions, 1), images, at)

    def _thinks(self, switch: bool | None) -> bool | None:
        """True if the prompt ends in an open think block, and False if in a closed one."""
        opening = self._openings[switch].rstrip()
        return opening.endswith(OPEN) if opening.endswith((OPEN, CLOSE)) else None

    def thinking(self, asked: bool | None) -> bool | None:
        """The switch that was asked for, or else the template's default. None: it knows nothing of thinking."""
        found = self._thinks(asked)
        if asked is None:
            return True if found is None and self._thinks(False) is False else found
        if found is (not asked):
            habit, state = ("always", "off") if found else ("never", "on")
            raise ConfigError(f"this model's chat template {habit} thinks, so thinking cannot be switched {state}")
        return asked

    def encode_reply(self, text: str, thinking: bool | None = None) -> tuple[int, ...]:
        """What the chat template renders for this reply after a prompt with this switch, up to its end token."""
        opening, thinks, text = self._openings[thinking], self._thinks(thinking), self._defused(text)
        if thinks is not None:
            text = with_block(*split_thought(text)) if thinks else without_block(text)
        turn = self._render((*_ASKED, ("assistant", (text,))), False, thinking)
        if turn.startswith(opening):
            text = turn[len(opening) :].removesuffix(self._after)
        elif thinks:  # a template that cuts the thought from every turn, even the last
            text = text.removeprefix(OPEN).removeprefix("\n")
        return (*self._ids(text), self.end_id)

    def decode_reply(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens[:-1] if tokens[-1] in self.stop_ids else tokens)).strip()

    def ids(self, keys: np.ndarray) -> np.ndarray:
        return np.where(keys < 0, self.images.token_id, keys)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _defused(self, text: str) -> str:
        """Users' text stays text: a zero-width space breaks up anything that spells a special token."""
        return self._special.sub(
            lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text.encode(errors="replace").decode()
        )

    def _render(self, outline: _Outline, generation_prompt: bool, thinking: bool | None) -> str:
        messages = []
        for role, parts in outline:
            content = [{"type": "image"} if p is None else {"type": "text", "text": self._defused(p)} for p in parts]
            messages.append({"role": role, "content": content})
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=generation_prompt, **template_arguments(thinking)
        )

    def _tokenize(self, outline: _Outline, thinking: bool | None) -> list[np.ndarray]:
        """The ids before, between and after the images."""
        marker = self.tokenizer.convert_ids_to_tokens(self.images.token_id)
        return [self._segment(text) for text in self._render(outline, True, thinking).split(marker)]
