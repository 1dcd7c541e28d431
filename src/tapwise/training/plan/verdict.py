"""Whether a recipe fits, and what to change if it does not."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, isfinite
from pathlib import Path
from typing import Any

import psutil
import torch

from tapwise.core import ConfigError
from tapwise.core.records import FORMAT_VERSION
from tapwise.learner.settings import world_size
from tapwise.training.plan.footprint import total
from tapwise.training.plan.peak import GIB, dialect_of, helpers, peak, phases
from tapwise.training.plan.skeletons import read_skeleton
from tapwise.training.recipe import Recipe, load_recipe

_USUAL_GIB = 24
_TOKEN_PIXELS = 28 * 28  # the least of today's families

Change = dict[str, Any]  # by dotted key


def plan(
    recipe: str | Path,
    overrides: Mapping[str, Any] | None = None,
    gpu_memory: float | None = None,
    gpus: int | None = None,
) -> dict[str, Any]:
    """The peak on one GPU of `gpu_memory` GiB, by default this machine's or 24, or under `model.device = "cpu"` in
    the machine's memory. `gpus` sets `learner.processes`."""
    if gpu_memory is not None and not (isfinite(gpu_memory) and gpu_memory > 0):
        raise ConfigError(f"the GPU's memory must be a positive number of GiB, not {gpu_memory}")
    chosen = load_recipe(recipe, {**(overrides or {}), **({} if gpus is None else {"learner.processes": gpus})})
    skeletons = {one.path: read_skeleton(one) for one, _ in (*helpers(chosen), (chosen.model, 0))}
    cpu = chosen.model.device == "cpu"
    room = gpu_memory * GIB if gpu_memory else _memory(cpu)
    found = phases(chosen, skeletons, cpu)
    most = max(map(total, found.values()))
    return {
        "format_version": FORMAT_VERSION,
        "device": "cpu" if cpu else "cuda",
        "processes": world_size(chosen.learner),
        "servers": chosen.rollout.engine != "local",
        "memory_gib": _gib(room),
        "peak_gib": _gib(most),
        "fits": most <= room,
        "phases": {phase: {name: _gib(count) for name, count in parts.items()} for phase, parts in found.items()},
        "changes": [
            {"set": change, "peak_gib": _gib(count), "fits": count <= room}
            for change, count in advise(chosen, skeletons, cpu, room)
        ],
    }


def as_flags(change: Change) -> str:
    return " ".join(f"--set {key}={str(value).lower()}" for key, value in change.items())


def _gib(count: float) -> float:
    return round(count / GIB, 3)


def _memory(cpu: bool) -> float:
    if cpu:
        return psutil.virtual_memory().total
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else _USUAL_GIB * GIB


def _remedies(recipe: Recipe) -> Iterator[Change]:
    """First those that cost only time, then those that change what is learned."""
    model = recipe.model
    prompt, reply = model.max_prompt_tokens, model.max_reply_tokens
    yield from ({"model.activation_checkpointing": True}, {"model.fast_path": True}, {"model.precision": "auto"})
    for share in (2, 4):
        yield {"model.sample_batch_tokens": max(prompt + reply, model.sample_batch // share)}
    yield {"model.micro_batch_tokens": min(model.micro_batch, prompt + 2 * reply)}
    yield from ({"rl.max_staleness": 0}, {"model.train_vision": False})
    yield {"model.lora_rank": min(model.lora_rank or 16, 16)}
    yield {"model.quantize": "4bit"}
    if (half := prompt // 2) >= 2048:
        dialect = dialect_of(recipe)
        pixels = min(dialect.max_pixels, max(1, half // 2 // dialect.images) * _TOKEN_PIXELS)
        yield {
            "model.max_prompt_tokens": half,
            "dialect.max_pixels": pixels,
            "model.micro_batch_tokens": min(model.micro_batch, half + 2 * reply),
        }


def _changed(recipe: Recipe, changes: Sequence[Change]) -> Recipe:
    for key, value in (item for change in changes for item in change.items()):
        table, name = key.split(".")
        recipe = recipe.model_copy(update={table: getattr(recipe, table).model_copy(update={name: value})})
    return recipe


def advise(recipe: Recipe, skeletons: Mapping[str, Any], cpu: bool, room: float) -> list[tuple[Change, float]]:
    """The mildest changes that make it fit, or else all that help. Each has the peak with it and those before it."""

    def after(changes: Sequence[Change]) -> float:
        try:
            return total(peak(_changed(recipe, changes), skeletons, cpu))
        except ConfigError:  # such as 4 bits for experts
            return inf

    chosen: list[Change] = []
    for change in _remedies(recipe):
        if room < (before := after(chosen)) and after([*chosen, change]) <= before:
            chosen.append(change)
    goal = max(room, after(chosen))
    for change in chosen[::-1]:
        if after(rest := [one for one in chosen if one is not change]) <= goal:
            chosen = rest
    steps: list[Change] = []
    while chosen:  # the greatest saving first
        steps.append(min(chosen, key=lambda change: after([*steps, change])))
        chosen.remove(steps[-1])
    return [(change, after(steps[: i + 1])) for i, change in enumerate(steps)]
