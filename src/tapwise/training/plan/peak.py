"""What a run holds on its fullest GPU, or on the CPU, in each phase."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError
from tapwise.dialects import DialectSettings
from tapwise.evaluation.judge.members import MAX_PROMPT_TOKENS, MAX_REPLY_TOKENS
from tapwise.learner.settings import world_size
from tapwise.models import folders
from tapwise.models.settings import ModelSettings
from tapwise.policies import is_url
from tapwise.policies.scripted import SCRIPTS
from tapwise.policies.settings import choose_dialect
from tapwise.training.plan.footprint import FP32, Footprint, Parts, total
from tapwise.training.reason import SAMPLED_STEPS
from tapwise.training.recipe import Recipe

GIB = 1 << 30
_CPU_RUNTIME = 0.6 * GIB  # of each process: Python and its libraries
_GPU_RUNTIME = GIB  # a guess at CUDA's context and the allocator's gaps
_ANY_SIZE = 1 << 24  # pixels


def _folder(path: str) -> Path | None:
    return folders.find(path) if folders.is_local(path) else None


def helpers(recipe: Recipe) -> list[tuple[ModelSettings, int]]:
    """The local teachers and judges as they are loaded, and how many replies each is asked for at once."""
    own = {"max_prompt_tokens", "max_reply_tokens", "quantize"}
    chosen = recipe.teacher.model_dump(include=own, exclude_none=True) | {"device": recipe.model.device}
    rows = max(recipe.env.size, SAMPLED_STEPS * recipe.reason.samples)
    found = [(_loaded(name, {}, chosen), rows) for name in recipe.teachers if not (name in SCRIPTS or is_url(name))]
    usual = {"max_prompt_tokens": MAX_PROMPT_TOKENS, "max_reply_tokens": MAX_REPLY_TOKENS}
    for judge in recipe.judge.models:
        chosen = judge.model_dump(include={*own, "device", "tile_pixels"}, exclude_none=True)
        found += [] if is_url(judge.policy) else [(_loaded(judge.policy, usual, chosen), 1)]
    return found


def _loaded(path: str, usual: dict[str, Any], chosen: dict[str, Any]) -> ModelSettings:
    recorded = ModelSettings.recorded(folder, "model") if (folder := _folder(path)) else ModelSettings()
    return recorded.model_copy(update=({} if recorded.model_fields_set else usual) | chosen | {"path": path})


def dialect_of(recipe: Recipe) -> DialectSettings:
    return choose_dialect(recipe.dialect.model_dump(exclude_unset=True), _folder(recipe.model.path)).settings


def has_reference(recipe: Recipe) -> bool:
    return any(table.kl for table in recipe.rl_stages.values())


def _rows(recipe: Recipe) -> int:
    """The most replies that the model is asked for at once."""
    scores = recipe.eval.live or recipe.eval.sop or recipe.eval.test_file or recipe.eval.validation_file
    refines = "reason" in recipe.stages and recipe.reason.rounds > 0
    return max(recipe.env.size * bool(scores or recipe.rl_stages), SAMPLED_STEPS * recipe.reason.samples * refines)


def phases(recipe: Recipe, skeletons: Mapping[str, Any], cpu: bool) -> dict[str, Parts]:
    """`skeletons` has the model and its helpers, by path. The peak is the largest phase."""
    world, offload = world_size(recipe.learner), recipe.learner.cpu_offload
    sharded, served = world > 1 or offload, recipe.rollout.engine != "local"
    if sharded and recipe.model.quantize != "none":
        raise ConfigError("FSDP2 cannot shard 4-bit weights: use one learner process and no learner.cpu_offload")
    own = Footprint(skeletons[recipe.model.path], recipe.model, cpu)
    dialect = dialect_of(recipe)
    trained, parks = FP32 * own.trained, own.lean and not sharded
    state = {"weights": own.weights(), "Adam": 2 * trained, "reference": trained * has_reference(recipe) * (not parks)}
    update = {"gradients": trained} | own.update(dialect.max_pixels, sharded)
    sampling = own.sampling(rows, dialect.max_pixels, dialect.images) if (rows := _rows(recipe)) and not served else {}
    runtime = _CPU_RUNTIME if cpu else _GPU_RUNTIME
    if sharded:
        share = 1 if cpu else 0 if offload else 1 / world  # on the CPU, all ranks are in one memory
        whole = own.tower_bytes * (not recipe.model.train_vision)
        state = {name: share * count for name, count in (state | {"weights": own.weights() - whole}).items()}
        ranks = world if cpu else 1
        state["weights"] += ranks * whole
        update = {name: ranks * count for name, count in update.items()} | {"gradients": share * trained}
        runtime *= ranks + (cpu or not served)
    elif parks and not recipe.model.train_vision and "tower" not in update:
        update["weights"] = -own.tower_bytes
    state |= {"teachers and judges": _beside(recipe, skeletons, cpu), "runtime": runtime}
    if not (sharded or recipe.asynchronous):
        found = {phase: _joined(state, parts) for phase, parts in (("update", update), ("sampling", sampling)) if parts}
        # The export is read back on the CPU. Loading takes about as much.
        return found | ({"export": _joined(state, {"mapped files": own.export_bytes})} if cpu else {})
    # The driver's copy samples during the update, or in another process, whose allocator keeps what it frees.
    return {"update": _joined({"second copy": own.weights() * (cpu or not served)}, state, update, sampling)}


def _beside(recipe: Recipe, skeletons: Mapping[str, Any], cpu: bool) -> float:
    """Each keeps its cache between calls."""
    count = 0.0
    for settings, rows in helpers(recipe):
        if cpu or settings.device != "cpu":
            one = Footprint(skeletons[settings.path], settings, cpu, trains=False)
            count += one.weights() + total(one.sampling(rows, _ANY_SIZE, 1))
    return count


def _joined(*groups: Parts) -> Parts:
    sums = Counter[str]()
    for parts in groups:
        sums.update(parts)
    return {name: count for name, count in sums.items() if count}


def peak(recipe: Recipe, skeletons: Mapping[str, Any], cpu: bool) -> Parts:
    return max(phases(recipe, skeletons, cpu).values(), key=total)
