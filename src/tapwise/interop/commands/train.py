"""The command that launches UI-S1's or verl's trainer, on one node or several."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError
from tapwise.interop.commands import hydra
from tapwise.interop.commands.batches import check_batches, whole_number
from tapwise.interop.commands.location import anchored
from tapwise.interop.commands.overrides import ROLLOUT, overrides
from tapwise.interop.commands.shell import Command, call, command, quote
from tapwise.interop.commands.train_settings import PRESETS, UI_S1_PROJECT, TrainSettings

# Other keys are derived from these, so an --extra that sets one counts as its flag.
_FLAG_OF = {
    "data.train_batch_size": "train_batch_size",
    "data.max_prompt_length": "max_prompt_length",
    "data.max_response_length": "max_response_length",
    f"{ROLLOUT}.n": "rollouts",
    "trainer.n_gpus_per_node": "gpus_per_node",
    "trainer.nnodes": "nnodes",
}


def train_command(**options: Any) -> Command:
    """`options` are the flags of `tapwise command train`, with underscores."""
    extras = hydra.parse_extras(TrainSettings.parse(options, "command train").extra)
    sizes = {
        _FLAG_OF[key.lstrip("+")]: whole_number(key, text)
        for key, text in extras.items()
        if key.lstrip("+") in _FLAG_OF
    }
    job = TrainSettings.parse(options | sizes, "command train")
    keys = hydra.merge(overrides(job), extras)
    check_batches(job, keys)
    if job.target == "ui-s1":
        _check_fork(keys)
    words = [quote(key if value is None else f"{key}={value}") for key, value in keys.items()]
    module = "main_dapo" if job.target == "ui-s1" else "main_ppo"
    trainer = call(f"python3 -m verl.trainer.{module}", [*_config(job), *words])
    launch = trainer if job.nnodes == 1 else _on_every_node(job, trainer)
    return command([*job.enter(job.target), _environment(job), launch], _notes(job))


def _check_fork(keys: dict[str, str | None]) -> None:
    """Two crashes of UI-S1's trainer that only an --extra can bring about."""
    plain = {key: (value or "").strip("'\"") for key, value in keys.items()}
    if plain["trainer.project_name"] != UI_S1_PROJECT:
        raise ConfigError(f"UI-S1 crashes unless trainer.project_name is {UI_S1_PROJECT}; use --project-name instead")
    filters = plain["algorithm.filter_groups.enable"].lower() == "true"
    metric, estimator = plain.get("algorithm.filter_groups.metric"), plain["algorithm.adv_estimator"]
    if filters and metric == "seq_future_reward" and estimator != "uis1":
        raise ConfigError(f"UI-S1 computes {metric} only for the uis1 estimator, not {estimator!r}; use --algorithm")


def _config(job: TrainSettings) -> Iterator[str]:
    is_fork = job.target == "ui-s1"
    if path := job.config_path or (is_fork and "examples/qwen_gui_static_grpo/config"):
        path = anchored(path) if job.config_path else path
        # Hydra would look for a relative path beside the trainer's module.
        yield "--config-path=" + ("" if path.startswith(("/", "pkg://")) else '"$PWD"/') + quote(path)
    if name := job.config_name or (is_fork and "traj_grpo"):
        yield f"--config-name={quote(name)}"


def _environment(job: TrainSettings) -> str:
    names = ["HYDRA_FULL_ERROR", "PYTHONFAULTHANDLER", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
    if job.target == "ui-s1" and job.engine == "vllm":
        names.append("VLLM_USE_V1")
    return " ".join(["export NCCL_DEBUG=INFO", *(f"{name}=1" for name in names)])


def _on_every_node(job: TrainSettings, trainer: str) -> str:
    # The trainer counts the cluster's GPUs once, and stops if a node has yet to join.
    wait = (
        'import ray; ray.init("auto"); ray.get(ray.util.placement_group('
        f'[{{"GPU": {job.gpus_per_node}}}] * {job.nnodes}, "STRICT_SPREAD").ready(), timeout=1800)'
    )
    trainer = trainer.replace("\n", "\n    ")
    return f"""\
: "${{MASTER_ADDR:?}}" "${{RANK:?}}" &&
if [ "$RANK" = 0 ]; then
  ray start --head --node-ip-address="$MASTER_ADDR" --port=6379 && (
    trap 'ray stop' EXIT;
    python3 -c {quote(wait)} &&
    {trainer}
  );
else
  ray start --address="$MASTER_ADDR:6379" &&
  while ray status >/dev/null 2>&1; do sleep 10; done;
fi"""


def _notes(job: TrainSettings) -> Iterator[str]:
    if job.preset not in PRESETS:
        yield f"The preset {job.preset!r} only names the run; the settings are those of {PRESETS[0]}."
    if not job.val_files:
        yield "Without --val-files, validation is off; the training files stand in because the trainer must load some."
    if job.nnodes > 1:
        yield f"Run it on all {job.nnodes} nodes, with MASTER_ADDR set to the first one's address and RANK from 0 up."
    if job.target == "verl":
        yield (
            "Stock verl does not read UI-S1 trajectories. Give it rows in its own format and a reward function, "
            "or name your own dataset class and agent loop with --extra."
        )
        return
    if job.project_name not in (None, UI_S1_PROJECT):
        yield f"UI-S1 needs the project {UI_S1_PROJECT}, so {job.project_name!r} names only the checkpoint folder."
    if job.engine == "sglang" and job.group > 1:
        yield (
            "As released, UI-S1's SGLang rollout ignores the trainer's request for one reply a row, so the "
            "replies are paired with the wrong steps. Mend that first, or use vllm."
        )
    if job.method == "ppo":
        yield "UI-S1 ships no PPO run on trajectories. Its critic needs trl, and GAE does not reach across steps."
    if job.method == "ppo" and job.gpus > 1:
        yield (
            "As released, UI-S1 does not pad the critic's batches, so it stops when a batch's steps do not divide "
            f"among {job.gpus} GPUs. Pad them in verl/trainer/ppo/dapo_ray_trainer.py first, as it does the actor's."
        )
    if os.path.isfile(path := job.train_files[0]):  # noqa: PTH113  as in is_here
        with Path(path).open("rb") as lines:
            episodes = sum(1 for _ in islice(filter(bytes.strip, lines), job.batch))
        if episodes < job.batch:
            yield f"{path!r} has {episodes} episodes here; the trainer stops unless it has a batch of {job.batch}."
