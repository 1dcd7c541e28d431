"""Qwen2.5-VL at its published sizes with random weights, and the pocket model's tokenizer. Nothing is downloaded."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2_5_VLConfig
from transformers.utils import logging

from tapwise.core import Observation, Reply
from tapwise.envs.sim import SimEnv
from tapwise.models.folders import POCKET

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"tiny": (64, 96, 2, 4, 2), "3b": (2048, 11008, 36, 16, 2), "7b": (3584, 18944, 28, 28, 4)}
_VOCABULARIES = {"3b": 151936, "7b": 152064}
_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
_TINY_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "fullatt_block_indexes": [1]}
_MEDIA = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
# A screenshot is 3,354 tokens. One micro-batch holds it with 80 replies, and the memory is that of one long sample.
LIMITS = {"micro_batch_tokens": 8192, "max_prompt_tokens": 8000, "max_reply_tokens": 64}


def config_of(size: str) -> Qwen2_5_VLConfig:
    tokenizer, tiny = AutoTokenizer.from_pretrained(POCKET), size == "tiny"
    text = dict(zip(_KEYS, SIZES[size], strict=True))
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3] if tiny else [16, 24, 24]}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    return Qwen2_5_VLConfig(
        text_config=text | ids | {"vocab_size": _VOCABULARIES.get(size, len(tokenizer)), "rope_parameters": rope},
        vision_config=(_TINY_TOWER if tiny else _TOWER) | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=size != "7b",
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in _MEDIA.items()},
    )


def write_model(size: str, folder: Path, device: str) -> str:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForImageTextToText.from_config(config_of(size), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(POCKET).save_pretrained(folder)
    pixels = {"shortest_edge": 4 * 28 * 28, "longest_edge": (32 if size == "tiny" else 16384) * 28 * 28}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "size": pixels}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


class CoinEnv(SimEnv):
    """Random weights solve nothing, and equal rewards give no gradient. So a model's episode earns a coin's toss."""

    _sampled = None

    async def step(self, reply: Reply) -> Observation:
        self._sampled = reply.generation
        return await super().step(reply)

    async def score(self) -> float:
        return float(sum(self._sampled.tokens) % 2) if self._sampled else await super().score()
