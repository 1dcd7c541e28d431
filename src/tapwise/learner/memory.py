"""Meets the worst case of memory before training does."""

import numpy as np
import torch

from tapwise.core import ConfigError
from tapwise.core.types import Prompt
from tapwise.models.encoder import Encoded
from tapwise.models.vlm import Vlm


def rehearse(vlm: Vlm, prompt: Prompt, reference: bool) -> int:
    """Run a full micro-batch of the longest sequences that the settings allow, beside the optimiser's memory.

    The sequences start with text and end as `prompt` does. Every position is scored, as when many replies share one
    short prompt. Returns the micro-batch's size in tokens.
    """
    settings, real = vlm.settings, vlm.encoder.encode(prompt)
    reply = (vlm.encoder.end_id,) * settings.max_reply_tokens
    length = settings.max_prompt_tokens + len(reply) - 1
    rows = max(1, settings.micro_batch // length)
    filler = max(1, max(length, -(-settings.micro_batch // rows)) - len(real) - len(reply) + 1)
    ordinary = [token for token in range(256) if token not in vlm.encoder.stop_ids]
    sequences = []
    for row in range(rows):
        start = Encoded(real.keys[:0], real.positions[:, :0], (), 0).extended([ordinary[row % len(ordinary)]] * filler)
        keys, positions = np.concatenate([start.keys, real.keys]), np.hstack([start.positions, real.positions + filler])
        sequences.append(Encoded(keys, positions, real.images, real.next_position + filler).extended(reply[:-1]))
    tokens = sum(map(len, sequences))
    try:
        ballast = [torch.zeros_like(parameter) for parameter in vlm.trainable.values() for _ in range(2 + reference)]
        vlm.logprobs(sequences, [reply[:1] * len(sequence) for sequence in sequences]).sum().backward()
        del ballast
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise ConfigError(
            f"the largest micro-batch, {tokens} tokens, does not fit in memory. Lower model.micro_batch_tokens or "
            "model.max_prompt_tokens, or set model.activation_checkpointing or model.lora_rank"
        ) from None
    finally:
        vlm.model.zero_grad()
        vlm.path.forget()
    return tokens
