"""Writes a checkpoint as a plain Hugging Face folder."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from tapwise.core import CheckpointError, ConfigError
from tapwise.core.files import write_json
from tapwise.core.settings import suggest
from tapwise.interop.checkpoints.architecture import Architecture
from tapwise.interop.checkpoints.companions import check_companions, find_companions
from tapwise.interop.checkpoints.lora import ADAPTER_FOLDER
from tapwise.interop.checkpoints.reading import Checkpoint, Source, open_checkpoint
from tapwise.interop.checkpoints.running import load, logits
from tapwise.interop.checkpoints.writing import check_target, new_folder
from tapwise.models.adapters import read_adapter
from tapwise.models.export import DTYPES, dtype_name, write_model
from tapwise.models.files import ADAPTER_WEIGHTS, change_config, read_json
from tapwise.models.templates import mend_template

log = logging.getLogger(__name__)

_DTYPES = DTYPES | {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MTP = "mtp_num_hidden_layers"


@dataclass(frozen=True)
class Merged:
    source: Path
    folder: Path
    tensors: int
    dtype: str
    lora_alpha: float | None


def merge_checkpoint(source: Source, target_dir: Path, dtype: str | None = None, keep_adapter: bool = False) -> Merged:
    """The folder appears only once it has been loaded again and run."""
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"unknown dtype {dtype!r}, {suggest(dtype, _DTYPES)}")
    check_target(target := Path(target_dir).expanduser().resolve())
    checkpoint = open_checkpoint(source, _DTYPES[dtype] if dtype else None, fold=not keep_adapter)
    if checkpoint.lora_alpha is None and (keep_adapter or source.lora_alpha is not None):
        raise ConfigError(f"{source.local_dir} has no LoRA adapter, so --lora-alpha and --keep-adapter do not apply")
    with new_folder(target) as folder:
        merged = _write(checkpoint, folder, target, keep_adapter)
        unloaded = list(checkpoint.unloaded)
        del checkpoint  # unmaps the shards before the model is loaded
        log.info("loading the merged model again")
        _reload(folder, merged.source, unloaded)
    return merged


def _write(checkpoint: Checkpoint, folder: Path, target: Path, keep_adapter: bool) -> Merged:
    architecture, adapter, source = checkpoint.architecture, checkpoint.adapter, checkpoint.layout.folder
    homes = [folder, folder / ADAPTER_FOLDER] if keep_adapter else [folder]
    for name, path in find_companions(checkpoint.homes, architecture.sees_images).items():
        for home in homes:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, home / name)
    write_json(folder / "config.json", architecture.values)
    check_companions(folder, architecture.sees_images, source)
    for home in homes:
        mend_template(home)
    if getattr(architecture.config.get_text_config(), _MTP, 0) and not checkpoint.unloaded:
        log.warning("%s lacks the mtp.* layer for speculative decoding; --hf-model-path can supply it", source)
        change_config(architecture.values, _MTP, 0, add=False)
    paths = (home / "generation_config.json" for home in checkpoint.homes)
    generation = next((read_json(path) for path in paths if path.is_file()), None)
    if generation is None and architecture.model.can_generate():
        generation = architecture.model.generation_config.to_dict()

    log.info("merging %s (%s)", source, checkpoint.layout.backend)
    write_model(
        folder, weights := checkpoint.weights | checkpoint.unloaded, architecture.values, generation or {}, source
    )
    if adapter and keep_adapter:
        adapter.save(folder / ADAPTER_FOLDER, target)
        shutil.copymode(folder / "config.json", folder / ADAPTER_FOLDER / ADAPTER_WEIGHTS)
    return Merged(source, target, len(weights), dtype_name(checkpoint.dtype), checkpoint.lora_alpha)


def _reload(folder: Path, source: Path, unloaded: list[str]) -> None:
    model = load(type(Architecture(folder).model), folder, source, unloaded, dtype="auto")
    if (adapter := folder / ADAPTER_FOLDER).is_dir():
        from peft import LoraConfig, get_peft_model

        config = LoraConfig.from_pretrained(adapter)
        config.base_model_name_or_path = None
        read_adapter(get_peft_model(model, config), adapter, "")
    if not logits(model).isfinite().all():
        raise CheckpointError(f"the model merged from {source} gives logits that are NaN or infinite")
