"""Finds, reads and writes Hugging Face model folders."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from tapwise.core import CheckpointError, ConfigError

POCKET = Path(__file__).parent / "pocket"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_DIGEST = "base_digest.txt"
_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


def find(path: str, revision: str | None = None) -> Path:
    """The folder for `pocket`, a local path, a run folder or a hub id."""
    folder = POCKET if path == "pocket" else Path(path).expanduser()
    if folder.exists():
        for candidate in (folder, folder / "model"):
            if (candidate / "config.json").is_file() or (candidate / ADAPTER_CONFIG).is_file():
                return candidate.resolve()
        raise ConfigError(f"{path} holds no model: it has no config.json")
    try:
        return Path(snapshot_download(path, revision=revision, allow_patterns=_FILES))
    except (OSError, HFValidationError) as error:
        raise ConfigError(
            f"{path!r} is no folder, and the hub did not supply it: {str(error).splitlines()[0]}"
        ) from None


def read(folder: Path) -> Any:
    """The model in fp32, from safetensors only. A LoRA checkpoint is folded into its base."""
    transformers_logging.disable_progress_bar()
    if (folder / ADAPTER_CONFIG).is_file():
        from peft import LoraConfig, get_peft_model

        config = LoraConfig.from_pretrained(folder)
        base = find(config.base_model_name_or_path)
        adapted = get_peft_model(read(base), config)
        read_adapter(adapted, folder, weights_digest(base))
        return adapted.merge_and_unload()
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"cannot load {folder} as a vision-language model: {str(error).splitlines()[0]}") from None
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model


def weights_digest(folder: Path) -> str:
    """Of samples from all through the weight files: enough to tell that a base model was trained further."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(1 << 14, size // 256)):
                file.seek(offset)
                digest.update(file.read(1 << 14))
    return digest.hexdigest()


def read_adapter(adapted: Any, folder: Path, base_digest: str) -> None:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if (folder / BASE_DIGEST).is_file() and (folder / BASE_DIGEST).read_text(encoding="utf-8") != base_digest:
        raise CheckpointError(f"the base model of {folder} has changed since that adapter was trained on it")
    try:
        weights = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {folder / ADAPTER_WEIGHTS}: {error}") from None
    if odd := sorted(get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() ^ weights.keys()):
        raise CheckpointError(
            f"{folder / ADAPTER_WEIGHTS} does not fit the model: {len(odd)} tensors differ, such as {odd[0]}"
        )
    set_peft_model_state_dict(adapted, weights)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors reports a full disk as an error of its own."""
    try:
        yield
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise


def copy_companions(source: Path, target: Path) -> None:
    """Copy the tokenizer, processor and chat template files."""
    for path in source.iterdir():
        if path.name.startswith(
            ("tokenizer", "vocab", "merges", "added_tokens", "special_tokens", "chat_template")
        ) or (path.name.endswith("processor_config.json")):
            shutil.copyfile(path, target / path.name)


def chat_template(folder: Path) -> str | None:
    """A template kept for the processor alone, which the tokenizer does not load."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes())["chat_template"] if path.is_file() else None
