"""Models with no memory behind their tensors. No weights are read or downloaded."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers import AutoModelForImageTextToText

from tapwise.core import CheckpointError, ConfigError
from tapwise.models import folders
from tapwise.models.files import ADAPTER_CONFIG, read_json
from tapwise.models.settings import ModelSettings
from tapwise.training.plan.released import SIZES, released_config


def read_skeleton(settings: ModelSettings, published: bool = True) -> Any:
    """With `published`, the hub is not asked for a model whose sizes are known."""
    config = _config(settings.path, settings.revision, published, ())
    try:
        with torch.device("meta"):
            return AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
    except ValueError:
        raise ConfigError(f"{settings.path} is a {config.model_type}, which is no vision-language model") from None


def _config(path: str, revision: str | None, published: bool, adapters: tuple[Path, ...]) -> Any:
    if published and path in SIZES and not revision and not folders.is_local(path):
        return released_config(path)
    folder = folders.find(path) if folders.is_local(path) else _download(path, revision)
    if not (folder / ADAPTER_CONFIG).is_file():
        return folders.config(folder)
    adapter = read_json(folder / ADAPTER_CONFIG)
    if not (base := adapter.get("base_model_name_or_path")) or folder in adapters:
        raise CheckpointError(f"{folder / ADAPTER_CONFIG} leads to no base model")
    return _config(str(base), adapter.get("revision"), published, (*adapters, folder))


def _download(path: str, revision: str | None) -> Path:
    try:
        return Path(snapshot_download(path, revision=revision, allow_patterns=["config.json", ADAPTER_CONFIG]))
    except (OSError, HFValidationError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{path!r} is no folder, and the hub did not supply its config: {cause:.200}") from None
