"""A training run from recipe to report."""

import json
import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapwise.cluster.switches import environment
from tapwise.core import CheckpointError, InputError, TrainingStoppedError
from tapwise.core.errors import LearnerLostError
from tapwise.core.extras import require
from tapwise.core.files import write_json
from tapwise.core.privacy import make_private
from tapwise.core.records import FORMAT_VERSION, read_record
from tapwise.core.redaction import hiding
from tapwise.evaluation.judge import make_judge
from tapwise.evaluation.scores import versions
from tapwise.learner.settings import is_follower, under_torchrun
from tapwise.learner.torchrun import follow, leading
from tapwise.models.files import ADAPTER_CONFIG, read_json
from tapwise.rollout.pool import Pool
from tapwise.training.dataset import fingerprint, swipe_settings
from tapwise.training.prepare import load_context, load_files, record_demonstrations, start_team
from tapwise.training.recipe import Recipe, key_of, load_recipe
from tapwise.training.run_folder import SUMMARY, RunFolder, State, failure_history, read_state
from tapwise.training.stage import Context
from tapwise.training.tracking import Tracker

log = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of the learner, from one checkpoint
_GO_ON = "to go on with other settings, make it the model.path of a run with a new --out"


def train(recipe: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run a TOML file or a built-in recipe in `out`, or resume it there, and return its summary.

    `overrides` maps dotted keys, such as `rl.updates`, to values.
    """
    if is_follower():
        with suppress(InputError):  # the driver reports it
            os.environ.update(load_recipe(recipe, overrides).learner.variables())
        follow()
    with leading(), ExitStack() as stack:
        plan, folder = load_recipe(recipe, overrides), RunFolder(Path(out))
        stack.enter_context(hiding(plan.model_dump()))
        plan = _settled(plan, folder)
        if plan.wandb.project:
            require("wandb", "wandb.project")
        if plan.learner.processes > 1 and not under_torchrun():
            require("ray", "learner.processes")
        stack.enter_context(environment(plan.learner.variables()))
        pool = stack.enter_context(Pool(plan.env, judge=make_judge(plan.judge), cluster=plan.cluster))
        stack.enter_context(folder.locked())
        if pool.hooks.physical:
            make_private(folder.path)
        try:
            return _train(plan, folder, pool, stack)
        except TrainingStoppedError as error:
            kept = "".join(f"\nThe last good checkpoint is {path}; {_GO_ON}" for path in folder.saved()[-1:])
            raise TrainingStoppedError(f"training stopped: {error}{kept}") from None


def _settled(recipe: Recipe, folder: RunFolder) -> Recipe:
    settled, asked = folder.settled(recipe), recipe.flat()
    if kept := [f"{key} = {json.dumps(value)}" for key, value in settled.flat().items() if value != asked.get(key)]:
        log.warning("%s keeps the values that it began with: %s", folder.path, ", ".join(kept))
    return settled


def _last(folder: RunFolder) -> tuple[Path | None, State]:
    latest = next(reversed(folder.saved()), None)
    return latest, read_state(latest) if latest else State()


def _as_adapted(recipe: Recipe, checkpoint: Path | None) -> Recipe:
    """An adapter keeps the layers that it began with."""
    if not (checkpoint and (checkpoint / ADAPTER_CONFIG).is_file()):
        return recipe
    targets = read_json(checkpoint / ADAPTER_CONFIG)["target_modules"]
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"lora_targets": targets})})


def _run_stages(recipe: Recipe, context: Context, folder: RunFolder, data: str, tracker: Tracker) -> State:
    """A learner process that is lost takes its share of the weights along, so the run goes back to a checkpoint."""
    from tapwise.training.loop import Loop
    from tapwise.training.metrics import MetricsLog

    losses = Counter[Path | None]()
    while True:
        latest, state = _last(folder)
        if latest:
            log.info("resuming from %s", latest)
        try:
            with ExitStack() as stack:
                if losses:
                    folder.begin(recipe, data, state)
                    context.rest_servers()
                    context.team = start_team(context.recipe, context.vlm)
                stack.callback(context.team.close)
                Loop(replace(context, stack=stack), folder, state, MetricsLog(folder.path, tracker)).run(latest)
            return state
        except LearnerLostError as error:
            losses[latest := _last(folder)[0]] += 1
            if under_torchrun() or losses[latest] > MAX_RESTARTS:
                raise LearnerLostError(f"{error}\nThe same command again resumes the run") from None
            log.warning("%s; starting the learner again", error)


def _train(recipe: Recipe, folder: RunFolder, pool: Pool, stack: ExitStack) -> dict[str, Any]:
    pool.spread = not folder.early
    examples, recorded = load_files(recipe, pool, probe=not folder.begun, early=folder.early)
    data = fingerprint(examples, [episode for episodes in recorded.values() for episode in episodes])
    data += pool.hooks.fingerprint() or ""
    changed = folder.changes(recipe, data)
    resized = {name: table.updates for name, table in recipe.rl_stages.items() if f"{key_of(name)}.updates" in changed}
    if (folder.path / SUMMARY).exists() and not resized:
        log.info("%s is already finished", folder.path)
        return read_record(folder.path / SUMMARY, CheckpointError)
    latest, state = _last(folder)
    folder.refuse_loss(recipe, state)
    for name, updates in resized.items():
        if name in recipe.stages[: state.stage]:
            raise CheckpointError(f"{key_of(name)}.updates cannot change: {folder.path} has gone on to a later stage")
        if name == recipe.stages[state.stage] and updates < state.update:
            raise CheckpointError(
                f"{key_of(name)}.updates cannot fall to {updates}: {folder.path} has made {state.update}"
            )
    if recipe.rl.fcf_history and not latest:
        failure_history(recipe.rl.fcf_history)

    # Imported here, so that a refusal does not wait for torch.
    from tapwise.training.export import export
    from tapwise.training.report import draw_report

    context = load_context(_as_adapted(recipe, latest), pool, examples, recorded, folder.path, stack)
    changes = folder.begin(recipe, data, state)
    try:
        record_demonstrations(context)
        if recipe.rollout.takes_turns:
            context.team.rest()
        pool.runner.run(context.engine.start())
    except InputError:
        if not latest:  # nothing was trained, so the mended recipe may use the same folder
            folder.abandon()
        raise
    tracker = stack.enter_context(Tracker(recipe, folder.path))
    state = _run_stages(recipe, context, folder, data, tracker)
    context.rest_servers()
    with folder.replacing_model():
        export(context)
    draw_report(folder.path, state.results)
    summary = {
        "format_version": FORMAT_VERSION,
        "stages": state.results,
        "recipe": recipe.table() | {"dialect": context.dialect.settings.model_dump()},
        "step_limits": pool.budgets if recipe.plays else {},
        "swipes": swipe_settings([*recipe.data.files, recipe.eval.test_file, recipe.eval.validation_file]),
        "runtime": context.team.runtime(),
        "rollout": context.engine.describe(),
        "changes": changes,
        "versions": versions(),
    }
    write_json(folder.path / SUMMARY, summary)
    tracker.summarise(state.results)
    return json.loads(json.dumps(summary))
