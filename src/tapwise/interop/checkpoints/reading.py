"""Opens a checkpoint of any layout as one model's tensors, under their published names."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from tapwise.core import CheckpointError, ConfigError
from tapwise.interop.checkpoints.architecture import Architecture
from tapwise.interop.checkpoints.fsdp import read_fsdp
from tapwise.interop.checkpoints.layout import Layout, find_layout, read_json, weight_files
from tapwise.interop.checkpoints.lora import ADAPTER_FOLDER, Adapter, Metadata, separate
from tapwise.interop.checkpoints.megatron import read_megatron
from tapwise.interop.checkpoints.tensors import Weights, read_safetensors
from tapwise.models import folders

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A checkpoint, and what its files may not say."""

    local_dir: Path
    backend: str | None = None
    hf_model_path: str | None = None  # the base model: a folder or a hub id
    lora_alpha: float | None = None
    tie_word_embedding: bool = False
    is_value_model: bool = False


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout
    architecture: Architecture
    weights: Weights
    adapter: Adapter | None
    homes: list[Path]  # where to look for the tokenizer and the like, best first

    @property
    def dtype(self) -> torch.dtype:
        """Of most of the weights."""
        sizes: Counter[torch.dtype] = Counter()
        for stored in self.weights.values():
            sizes[stored.dtype] += stored.nbytes
        return sizes.most_common(1)[0][0]


def open_checkpoint(source: Source, dtype: torch.dtype | None = None, fold: bool = True) -> Checkpoint:
    layout = find_layout(source.local_dir, source.backend)
    folder = layout.folder
    if layout.format == "dist_ckpt":
        raise CheckpointError(
            f"{layout.shards[0].parent} is in Megatron's distributed format, which tapwise does not read. Either add "
            "hf_model to the checkpoint's save_contents, or convert it on a GPU with "
            "`python -m verl.model_merger merge --backend megatron`"
        )
    _check_manifest(folder)
    metadata = Metadata.read(folder, layout.shards[0].parent)
    base = _find_base(source, layout, metadata)
    homes = [home for home in (layout.config_folder, folder, base) if home]
    if not (described := layout.config_folder or base):
        raise CheckpointError(f"{folder} has no config.json; name the base model with --hf-model-path")
    architecture = Architecture(described, source.is_value_model)
    if source.tie_word_embedding:
        architecture.tie(True)

    parts = separate(_read(layout, architecture, source.is_value_model))
    adapter = None
    if parts.factors or parts.wrapped:
        adapter = Adapter(parts, metadata, source.lora_alpha, architecture, folder)

    tensors, origin = parts.base, folder
    if adapter and (not tensors or layout.shards[0].name == folders.ADAPTER_WEIGHTS):
        if not base:
            raise CheckpointError(f"{folder} holds only an adapter; name its base model with --hf-model-path")
        if (digest := folder / folders.BASE_DIGEST).is_file():
            if digest.read_bytes() != folders.weights_digest(base).encode():
                raise CheckpointError(f"{base} is not the model that the adapter in {folder} was trained on")
            dtype = dtype or torch.float32  # tapwise trained on the base in float32, whatever it is stored in
        tensors, origin = read_safetensors(weight_files(base)) | tensors, base
    weights = architecture.publish(tensors, origin)
    if adapter and fold:
        weights = adapter.fold({head: weights[name] for head, name in architecture.tied.items()} | weights, dtype)
    weights = {name: stored.cast(dtype) for name, stored in weights.items()}
    return Checkpoint(layout, architecture, _without_ties(weights, architecture, source), adapter, homes)


def _check_manifest(folder: Path) -> None:
    """tapwise lists a checkpoint's files. Merging needs the settings among them, and not the optimiser."""
    if (folder / "state.json").is_file() and isinstance(files := read_json(folder / "state.json").get("files"), dict):
        for name in files:
            if "/" not in name and name.endswith((".json", ".jinja", ".txt")) and not (folder / name).is_file():
                raise CheckpointError(f"{folder / name} is missing")


def _find_base(source: Source, layout: Layout, metadata: Metadata) -> Path | None:
    if source.hf_model_path:
        return folders.find(source.hf_model_path)
    named = metadata.values.get("base_model_name_or_path")
    if not named or layout.shards[0].name != folders.ADAPTER_WEIGHTS:
        return None
    try:
        return folders.find(str(named))
    except ConfigError as error:
        raise CheckpointError(f"{metadata.path} names its base model, but {error}. Pass --hf-model-path") from None


def _read(layout: Layout, architecture: Architecture, is_value_model: bool) -> Weights:
    if layout.format == "fsdp":
        return read_fsdp(layout)
    if layout.format == "megatron":
        return read_megatron(layout, architecture.config, is_value_model)
    return read_safetensors([*layout.shards, *weight_files(layout.folder / ADAPTER_FOLDER)])


def _without_ties(weights: Weights, architecture: Architecture, source: Source) -> Weights:
    """A tied head is stored once. One that training made different is kept, or the model would change."""
    tied = architecture.tied
    if all(torch.equal(weights[head].load(), weights[name].load()) for head, name in tied.items() if head in weights):
        return {name: stored for name, stored in weights.items() if name not in tied}
    if source.tie_word_embedding:
        raise ConfigError(f"the head in {source.local_dir} differs from the embedding; leave out --tie-word-embedding")
    log.warning("the head in %s differs from the embedding, so the two are no longer tied", source.local_dir)
    architecture.tie(False)
    return {head: weights[name] for head, name in tied.items()} | weights
