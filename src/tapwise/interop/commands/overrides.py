"""The config keys of a training run, for UI-S1's traj_grpo and for verl 0.9.1's ppo_trainer."""

from tapwise.interop.commands.hydra import Value
from tapwise.interop.commands.location import anchored
from tapwise.interop.commands.train_settings import UI_S1_PROJECT, TrainSettings

MODEL, ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout", "ref"))

_ESTIMATORS = {"ui-s1": "uis1", "grpo": "grpo", "dapo": "grpo", "ppo": "gae"}


def overrides(job: TrainSettings) -> dict[str, Value]:
    """Sorted by key. A key that the target's config lacks starts with `+`."""
    keys = _shared(job) | _algorithm(job) | (_ui_s1(job) if job.target == "ui-s1" else _verl(job))
    return dict(sorted(keys.items(), key=lambda item: item[0].lstrip("+")))


def _files(paths: list[str]) -> Value:
    return anchored(paths[0]) if len(paths) == 1 else [anchored(path) for path in paths]


def _experiment(job: TrainSettings) -> str:
    return job.experiment_name or f"{job.preset}_{job.method}"


def _shared(job: TrainSettings) -> dict[str, Value]:
    return {
        "data.train_files": _files(job.train_files),
        # Both trainers load a validation set even when they never use it.
        "data.val_files": _files(job.val_files or job.train_files),
        "data.train_batch_size": job.batch,
        "data.val_batch_size": job.val_batch_size or 8 * job.batch,
        "data.max_prompt_length": job.max_prompt_length,
        "data.max_response_length": job.max_response_length,
        "data.truncation": "error",
        f"{MODEL}.path": anchored(job.model_path),
        f"{MODEL}.use_remove_padding": True,
        f"{MODEL}.enable_gradient_checkpointing": True,
        f"{ACTOR}.optim.lr": 1e-6,
        f"{ACTOR}.use_torch_compile": False,
        f"{ACTOR}.ppo_mini_batch_size": job.batch,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1,
        f"{ACTOR}.entropy_coeff": 0.0,
        f"{ACTOR}.fsdp_config.param_offload": True,
        f"{ACTOR}.fsdp_config.optimizer_offload": True,
        f"{ROLLOUT}.name": job.engine,
        f"{ROLLOUT}.n": job.group,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 1,
        f"{ROLLOUT}.tensor_model_parallel_size": 8 if job.large else 1,
        f"{ROLLOUT}.gpu_memory_utilization": 0.5 if job.large else 0.6,
        f"{ROLLOUT}.max_model_len": job.context,
        f"{REF}.log_prob_micro_batch_size_per_gpu": 1,
        f"{REF}.fsdp_config.param_offload": True,
        "trainer.logger": ["console"],
        "trainer.experiment_name": _experiment(job),
        "trainer.n_gpus_per_node": job.gpus_per_node,
        "trainer.nnodes": job.nnodes,
        "trainer.critic_warmup": 0,
        "trainer.save_freq": 10 if job.large else 5,
        "trainer.test_freq": (5 if job.large else 10) if job.val_files else -1,
        "trainer.val_before_train": False,
        "trainer.total_epochs": 2 if job.large else 3,
    }


def _algorithm(job: TrainSettings) -> dict[str, Value]:
    keys: dict[str, Value] = {
        "algorithm.adv_estimator": _ESTIMATORS[job.method],
        "algorithm.use_kl_in_reward": False,
        "algorithm.filter_groups.enable": job.filters,
        f"{ACTOR}.use_kl_loss": job.method != "dapo",
    }
    if job.method == "dapo":
        keys |= {f"{ACTOR}.clip_ratio_low": 0.2, f"{ACTOR}.clip_ratio_high": 0.28, f"{ACTOR}.clip_ratio_c": 10.0}
        keys[f"{ACTOR}.loss_agg_mode"] = "token-mean"
    else:
        keys |= {f"{ACTOR}.kl_loss_coef": 0.0001, f"{ACTOR}.kl_loss_type": "low_var_kl"}
    if job.method == "ui-s1":
        keys |= {
            "algorithm.gamma": 0.5 if job.gamma is None else job.gamma,
            "algorithm.uis1.mode": job.mode or "mean_std_norm",
            "algorithm.uis1.step_advantage_w": 1.0,
        }
    if job.method == "ppo":
        keys |= {
            "algorithm.gamma": 1.0 if job.gamma is None else job.gamma,
            "algorithm.lam": 1.0,
            "critic.model.path": anchored(job.model_path),
            "critic.model.use_remove_padding": True,
            "critic.optim.lr": 1e-5,
            "critic.ppo_micro_batch_size_per_gpu": 1,
        }
    return keys


def _ui_s1(job: TrainSettings) -> dict[str, Value]:
    keys: dict[str, Value] = {
        "algorithm.patch_threshold": 2 if job.patch_threshold is None else job.patch_threshold,
        f"{ACTOR}.use_fixed_num_mini_batches": True,
        f"{ACTOR}.fixed_num_mini_batches": 1 if job.large else 4,
        f"{ACTOR}.checkpoint.contents": ["model", "hf_model", "optimizer", "extra"],
        f"{ROLLOUT}.limit_images": 2,
        f"{ROLLOUT}.max_num_batched_tokens": max(job.context, 32768),  # unchunked, a prompt must fit in one batch
        f"{ROLLOUT}.enable_chunked_prefill": False,
        f"{ROLLOUT}.enforce_eager": False,
        f"{ROLLOUT}.free_cache_engine": False,
        # main_dapo picks its trainer class by this name, and crashes on any other.
        "trainer.project_name": UI_S1_PROJECT,
    }
    if job.project_name not in (None, UI_S1_PROJECT):
        keys["trainer.default_local_dir"] = f"checkpoints/{job.project_name}/{_experiment(job)}"
    if job.filters:
        # Only the uis1 estimator computes the returns behind seq_future_reward.
        metric, threshold = ("seq_future_reward", 0.3) if job.method == "ui-s1" else ("seq_reward", 0.1)
        keys["algorithm.filter_groups.metric"] = metric
        keys["algorithm.filter_groups.std_threshold"] = threshold if job.std_threshold is None else job.std_threshold
    if job.method == "ppo":
        # The critic needs equal mini-batches from a varying number of steps, and one row a GPU always divides.
        keys["critic.ppo_mini_batch_size"] = job.least_batch
    return keys


def _verl(job: TrainSettings) -> dict[str, Value]:
    keys: dict[str, Value] = {"trainer.project_name": job.project_name or "gui_agent"}
    if job.filters:
        keys["algorithm.filter_groups.metric"] = "reward"
    if job.method == "dapo":
        overlong = "+reward.reward_kwargs.overlong_buffer_cfg"
        keys |= {
            "reward.reward_manager.name": "dapo",
            "+reward.reward_kwargs.max_resp_len": job.max_response_length,
            f"{overlong}.enable": True,
            f"{overlong}.len": max(1, job.max_response_length // 4),
            f"{overlong}.penalty_factor": 1.0,
            f"{overlong}.log": False,
        }
    return keys
