"""Loads a model as transformers would, and runs it on a fixed sequence of tokens."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging as transformers_logging

from tapwise.core import CheckpointError
from tapwise.models.stored import listing

_TOKENS = 16


def load(model_class: Any, folder: Path | None, source: Path, unloaded: Iterable[str] = (), **options: Any) -> Any:
    transformers_logging.disable_progress_bar()
    model, report = model_class.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    if odd := {*report["missing_keys"], *report["unexpected_keys"]} - set(unloaded):
        raise CheckpointError(f"the model from {source} does not load back: transformers cannot place {listing(odd)}")
    return model


@torch.no_grad()
def logits(model: Any) -> Tensor:
    size = model.get_input_embeddings().num_embeddings
    tokens = torch.linspace(size // 4, size // 2, _TOKENS).long()  # special tokens lie at the vocabulary's ends
    return model(input_ids=tokens[None]).logits[0].float()
