"""The models, and whether memory and disk have room for training one."""

import os
import shutil
from functools import partial
from pathlib import Path

import psutil

from tapwise.core import ConfigError
from tapwise.models.settings import ModelSettings
from tapwise.training.doctor.findings import Findings, Result, attempt, size
from tapwise.training.doctor.footprint import FP32, Shape, largest_batch, read_shape
from tapwise.training.recipe import Recipe
from tapwise.training.run_folder import RunFolder

_DOUBT = 1.5  # the estimate of activations may be out by this factor, either way
_MODEL_FIX = "name a vision-language model's folder or hub id; a private one needs `hf auth login`"
_DISK_FIX = "free some, choose another --out, lower keep_checkpoints, or set model.lora_rank"


def check_resources(recipe: Recipe, others: dict[str, ModelSettings], out: Path) -> Findings:
    """`others` are the local teachers and judges."""
    shapes: dict[str, Shape] = {}

    def read(name: str, settings: ModelSettings) -> Result:
        shapes[name] = shape = read_shape(settings)
        return Result("ok", f"{settings.path}: {shape.config.model_type}, {shape.total / 1e6:,.1f}M parameters")

    models = {"model": recipe.model} | others
    findings = {name: attempt(partial(read, name, settings), _MODEL_FIX) for name, settings in models.items()}
    shape = shapes.get("model")
    beside = sum(FP32 * shapes[name].total for name in others if name in shapes)
    memory = Result("note", "not estimated without the model's config")
    if shape:
        memory = attempt(partial(_memory, recipe, shape, beside), "check model.device and `nvidia-smi`")
    return findings | {"memory": memory, "disk": attempt(partial(_disk, recipe, shape, out), _DISK_FIX)}


def _has_reference(recipe: Recipe) -> bool:
    return any(table.kl for table in recipe.rl_stages.values())


def _memory(recipe: Recipe, shape: Shape, beside: int) -> Result:
    import torch

    model = recipe.model
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if model.device == "auto" else model.device)
    on_gpu = device.type == "cuda"
    if on_gpu and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"model.device is {device}, but torch sees {count} GPUs; set model.device=auto")
    free = torch.cuda.mem_get_info(device.index)[0] if on_gpu else psutil.virtual_memory().available
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    activations = shape.activations(model, model.precision == "bf16" or (model.precision == "auto" and has_bf16))
    parts = shape.state(_has_reference(recipe)) | {"teachers and judges": beside}
    fixed = sum(parts.values())
    terms = ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)
    detail = (
        f"training needs about {size(fixed + activations)}, and {device if on_gpu else 'the CPU'} has {size(free)} "
        f"free: {terms}, activations {size(activations)} for {largest_batch(model):,} tokens"
    )
    if not on_gpu:
        detail += f". On a GPU in bf16, about {size(fixed + shape.activations(model, model.precision != 'fp32'))}"
    if fixed + activations * _DOUBT <= free:
        return Result("ok", detail)
    fixes = [f"set model.{key}" for key in ("lora_rank", "activation_checkpointing") if not getattr(model, key)]
    fix = ", ".join([*fixes, "lower model.micro_batch_tokens and model.max_prompt_tokens, or use a smaller model"])
    if parts["weights"] > free:
        fix = "the weights alone do not fit: use a smaller model, or a device with more memory"
    return Result("warn" if fixed + activations / _DOUBT <= free else "fail", detail, fix)


def _disk(recipe: Recipe, shape: Shape | None, out: Path) -> Result:
    out = out.expanduser().absolute()
    folder = next(path for path in (out, *out.parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        return Result("fail", f"{folder} is not a folder that you can write to", "choose another --out")
    free = shutil.disk_usage(folder).free
    if not shape:
        return Result("note", f"{folder} has {size(free)} free; checkpoints are not sized without the model's config")
    each = shape.checkpoint(recipe.model, _has_reference(recipe))
    written = sum(file.stat().st_size for saved in RunFolder(out).saved() for file in saved.iterdir())
    # A new checkpoint is whole before an old one goes, and each stage's best may be older than the latest ones.
    count = recipe.keep_checkpoints + 1
    least = count * each + FP32 * shape.total - written
    most = max(0, least + len(recipe.stages) * each)
    detail = (
        f"up to {count + len(recipe.stages)} checkpoints of {size(each)} and the final model need {size(most)}, "
        f"and {folder} has {size(free)} free"
    )
    return Result("ok", detail) if most <= free else Result("warn" if least <= free else "fail", detail, _DISK_FIX)
