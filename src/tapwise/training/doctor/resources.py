"""The models, and whether memory and disk have room for training one."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from tapwise.core import ConfigError
from tapwise.models.settings import ModelSettings
from tapwise.training.doctor.findings import Findings, Result, attempt, failed, size
from tapwise.training.recipe import Recipe
from tapwise.training.run_folder import RunFolder

_DOUBT = 1.15  # the plan may be out by this factor, either way
_MODEL_FIX = "name a vision-language model's folder or hub id; a private one needs `hf auth login`"
_DISK_FIX = "free some, choose another --out, lower keep_checkpoints, or set model.lora_rank"


def check_resources(recipe: Recipe, others: dict[str, ModelSettings], out: Path) -> Findings:
    """`others` are the local teachers and judges."""
    skeletons: dict[str, Any] = {}

    def read(settings: ModelSettings) -> Result:
        from tapwise.models import folders
        from tapwise.training.plan.skeletons import read_skeleton

        model = read_skeleton(settings, published=False)
        if folders.is_local(settings.path) and not any((folder := folders.find(settings.path)).glob("*.safetensors")):
            raise ConfigError(f"{folder} holds no safetensors file; save the model again with `save_pretrained`")
        skeletons[settings.path] = model
        return Result(
            "ok", f"{settings.path}: {model.config.model_type}, {model.num_parameters() / 1e6:,.1f}M parameters"
        )

    models = {"model": recipe.model} | others
    findings = {name: attempt(partial(read, settings), _MODEL_FIX) for name, settings in models.items()}
    memory = Result("note", "not estimated without every model's config")
    if not failed(findings):
        memory = attempt(partial(_memory, recipe, skeletons), "check model.device and `nvidia-smi`")
    return findings | {
        "memory": memory,
        "disk": attempt(partial(_disk, recipe, skeletons.get(recipe.model.path), out), _DISK_FIX),
    }


def _memory(recipe: Recipe, skeletons: dict[str, Any]) -> Result:
    import torch

    from tapwise.training.plan.peak import peak
    from tapwise.training.plan.verdict import advise, as_flags

    model = recipe.model
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if model.device == "auto" else model.device)
    cpu = device.type == "cpu"
    if not cpu and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"model.device is {device}, but torch sees {count} GPUs; set model.device=auto")
    free = psutil.virtual_memory().available if cpu else torch.cuda.mem_get_info(device.index)[0]
    needed = sum((parts := peak(recipe, skeletons, cpu)).values())
    terms = ", ".join(f"{name} {size(count)}" for name, count in parts.items())
    detail = f"training needs about {size(needed)}, and {'the CPU' if cpu else device} has {size(free)} free: {terms}"
    if cpu:
        detail += ". `tapwise plan` sizes it for a GPU"
    if needed * _DOUBT <= free:
        return Result("ok", detail)
    steps = advise(recipe, skeletons, cpu, free / _DOUBT)
    fix = "use a smaller model, or a device with more memory"
    if steps and steps[-1][1] <= free:
        fix = " ".join(as_flags(change) for change, _ in steps)
    return Result("warn" if needed / _DOUBT <= free else "fail", detail, fix)


def _disk(recipe: Recipe, skeleton: Any, out: Path) -> Result:
    out = out.expanduser().absolute()
    folder = next(path for path in (out, *out.parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        return Result("fail", f"{folder} is not a folder that you can write to", "choose another --out")
    free = shutil.disk_usage(folder).free
    if skeleton is None:
        return Result("note", f"{folder} has {size(free)} free; checkpoints are not sized without the model's config")
    from tapwise.training.plan.footprint import Footprint
    from tapwise.training.plan.peak import has_reference

    model = Footprint(skeleton, recipe.model, cpu=False)
    each = model.checkpoint(has_reference(recipe))
    written = sum(file.stat().st_size for saved in RunFolder(out).saved() for file in saved.iterdir())
    # A new checkpoint is whole before an old one goes, and each stage's best may be older than the latest ones.
    count = recipe.keep_checkpoints + 1
    least = count * each + model.export_bytes - written
    most = max(0, least + len(recipe.stages) * each)
    detail = (
        f"up to {count + len(recipe.stages)} checkpoints of {size(each)} and the final model need {size(most)}, "
        f"and {folder} has {size(free)} free"
    )
    return Result("ok", detail) if most <= free else Result("warn" if least <= free else "fail", detail, _DISK_FIX)
