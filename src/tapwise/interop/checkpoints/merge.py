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
from tapwise.interop.checkpoints.writing import check_target, new_folder, write_weights
from tapwise.models import folders

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    if checkpoint.adapter is None and (keep_adapter or source.lora_alpha is not None):
        raise ConfigError(f"{source.local_dir} has no LoRA adapter, so --lora-alpha and --keep-adapter do not apply")
    with new_folder(target) as folder:
        merged = _write(checkpoint, folder, target, keep_adapter)
        del checkpoint  # unmaps the shards before the model is loaded
        log.info("loading the merged model again")
        _reload(folder, merged.source)
    return merged


def _write(checkpoint: Checkpoint, folder: Path, target: Path, keep_adapter: bool) -> Merged:
    architecture, adapter, source = checkpoint.architecture, checkpoint.adapter, checkpoint.layout.folder
    dtype = str(checkpoint.dtype).removeprefix("torch.")
    architecture.change("dtype", dtype, add="torch_dtype" not in architecture.values)
    architecture.change("torch_dtype", dtype, add=False)
    write_json(folder / "config.json", architecture.values)
    for name, path in find_companions(checkpoint.homes, architecture.sees_images).items():
        for home in [folder, folder / ADAPTER_FOLDER] if keep_adapter else [folder]:
            (home / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, home / name)
    check_companions(folder, architecture.sees_images, source)

    log.info("merging %s (%s)", source, checkpoint.layout.backend)
    write_weights(checkpoint.weights, folder, source)
    if adapter and keep_adapter:
        adapter.save(folder / ADAPTER_FOLDER, target)
    for path in folder.rglob("*.safetensors"):  # written readable by their owner alone
        shutil.copymode(folder / "config.json", path)
    return Merged(source, target, len(checkpoint.weights), dtype, adapter.alpha if adapter else None)


def _reload(folder: Path, source: Path) -> None:
    model = load(type(Architecture(folder).model), folder, source, dtype="auto")
    if (adapter := folder / ADAPTER_FOLDER).is_dir():
        from peft import LoraConfig, get_peft_model

        config = LoraConfig.from_pretrained(adapter)
        config.base_model_name_or_path = None
        folders.read_adapter(get_peft_model(model, config), adapter, "")
    if not logits(model).isfinite().all():
        raise CheckpointError(f"the model merged from {source} gives logits that are NaN or infinite")
