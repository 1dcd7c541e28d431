"""Refuses the batch sizes that the trainers' own start-up checks would refuse."""

import re
from collections.abc import Mapping

from tapwise.core import ConfigError
from tapwise.interop.commands.overrides import ACTOR, ROLLOUT
from tapwise.interop.commands.train_settings import TrainSettings


def whole_number(key: str, text: str | None) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text or ""):
        raise ConfigError(f"{key} must be a whole number above 0, not {text!r}")
    return int(text or "")


def check_batches(job: TrainSettings, overrides: Mapping[str, str | None]) -> None:
    """`overrides` are the printed ones, so that `--extra` is checked too."""
    values = {key.lstrip("+"): value for key, value in overrides.items()}

    def number(key: str, default: int = 1) -> int:
        return whole_number(key, values[key]) if key in values else default

    gpus = f"{job.gpus} GPUs ({job.nnodes} x {job.gpus_per_node})"
    if job.gpus % (parallel := number(key := f"{ROLLOUT}.tensor_model_parallel_size")):
        raise ConfigError(f"{gpus} cannot be split into engines of {key}={parallel}")
    dynamic = str(values.get(f"{ACTOR}.use_dynamic_bsz")).lower() == "true"
    if job.batch % job.least_batch and not (dynamic and job.target == "verl"):
        raise ConfigError(
            f"a train batch size of {job.batch} with {job.group} rollouts each makes {job.batch * job.group}, which "
            f"{gpus} cannot share evenly; use a multiple of {job.least_batch}"
        )
    for role in (ACTOR, "critic") if job.method == "ppo" else (ACTOR,):
        mini = number(mini_key := f"{role}.ppo_mini_batch_size", number(f"{ACTOR}.ppo_mini_batch_size"))
        if mini > job.batch and not dynamic:
            raise ConfigError(f"{mini_key}={mini} is larger than the train batch size of {job.batch}")
        if job.gpus % (parallel := number(key := f"{role}.ulysses_sequence_parallel_size")):
            raise ConfigError(f"{gpus} cannot be split into groups of {key}={parallel}")
        rows, left = divmod(mini * job.group, job.gpus // parallel)
        source = f"{mini_key}={mini} with {job.group} rollouts each"
        if not rows or (left and job.target == "verl"):  # UI-S1 rounds down
            raise ConfigError(f"{source} makes {mini * job.group}, which {gpus} cannot share evenly")
        key = f"{role}.ppo_micro_batch_size_per_gpu"
        if values.get(key) != "null" and not (dynamic and job.target == "verl") and rows % number(key):
            raise ConfigError(f"{source} gives each of {gpus} {rows}, which is no multiple of {key}={values[key]}")
