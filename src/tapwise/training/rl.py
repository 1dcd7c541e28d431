"""Online RL with AdaGRPO. With SPA, replay, pruning and FCF off it is GRPO."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from tapwise.algorithms.credit import Trajectory, group_advantages, prune_negatives, shaped_rewards, to_samples
from tapwise.algorithms.curriculum import Curriculum
from tapwise.algorithms.replay import PositiveReplay
from tapwise.core import Episode, Screenshot, StopReason, TrainingStoppedError
from tapwise.core.seeds import derive_seed, draw_tasks
from tapwise.core.types import Generation, Message
from tapwise.data.writing import append_episodes, store_screenshot
from tapwise.learner.learner import Objective
from tapwise.policies.local import LocalPolicy
from tapwise.training.run_folder import EPISODES, failure_history
from tapwise.training.stage import Batch, Context

log = logging.getLogger(__name__)

_FLAT_SHARE, _FLAT_UPDATES = 0.9, 5  # explain it when this share of groups has no signal for so long


class RlStage:
    def __init__(self, context: Context) -> None:
        self._context, self._seed = context, context.recipe.seed
        self.settings = s = context.recipe.rl
        self.objective = Objective(s.grad_clip, s.weight_decay, s.clip, s.kl, s.temperature)
        self.total = s.updates
        self._replay = PositiveReplay(s.replay_size, s.replay_kappa, s.replay_gamma)
        self._curriculum = Curriculum(
            draw_tasks(context.pool.budgets, "train", s.tasks, self._seed, "rl"), self._seed, s.fcf
        )
        self._flat_updates = 0

    def finished(self, update: int) -> bool:
        return update >= self.total

    def batch(self, update: int) -> Batch:
        context, s = self._context, self.settings
        if not update and s.fcf and s.fcf_history:
            count = self._curriculum.inherit(failure_history(s.fcf_history))
            log.info("rl: %d failing tasks of rl.fcf_history are in this pool; pools of one seed share tasks", count)
        tasks = self._curriculum.draw(s.groups)
        jobs = [
            (task, derive_seed(self._seed, "rl", update, g, i))
            for g, task in enumerate(tasks)
            for i in range(s.group_size)
        ]
        episodes = context.pool.run(LocalPolicy(context.vlm, context.dialect, s.temperature), jobs)
        fresh: list[Trajectory] = []
        rewards: list[float] = []
        flat = []
        for g, task in enumerate(tasks):
            played = episodes[g * s.group_size : (g + 1) * s.group_size]
            if s.save_episodes_every and (update + 1) % s.save_episodes_every == 0:
                append_episodes(context.out / EPISODES, played, stage="rl", update=update + 1, group=g)
            if group := [episode for episode in played if episode.reward is not None]:
                self._curriculum.report(task, any(episode.success for episode in group))
                shaped = shaped_rewards(group, s.spa, s.spa_alpha)
                advantages = group_advantages(shaped)
                fresh += [
                    _trajectory(e, a, update * s.groups + g) for e, a in zip(group, advantages, strict=True) if e.steps
                ]
                rewards += shaped
                flat.append(not any(advantages))
        if not fresh:
            raise TrainingStoppedError(
                "no prompt fits in model.max_prompt_tokens; raise it, or lower dialect.max_pixels"
            )

        replayed = self._replay.exchange(fresh) if s.replay else []
        batch = fresh + replayed
        if s.prune_negatives:
            batch = prune_negatives(batch, s.negatives_per_positive, Random(derive_seed(self._seed, "prune", update)))
        samples = to_samples(batch)
        # A batch with no signal at all stays whole: a collapsed policy gives such batches, and its KL must be seen.
        if not s.kl or (s.skip_flat_groups and any(sample.advantage for sample in samples)):
            samples = [sample for sample in samples if sample.advantage]
        metrics = _episode_metrics(episodes) | {
            "reward": fmean(rewards),
            "entropy": -fmean(value for t in fresh for step in t.steps for value in step.logprobs),
            "flat_groups": fmean(flat),
            "replayed": len(replayed),
            "replay_buffer": len(self._replay.items),
            "pruned": len(fresh) + len(replayed) - len(batch),
            "epoch": self._curriculum.epoch,
            **{f"tasks_{name}": count for name, count in self._curriculum.counts().items()},
        }
        self._explain_flat_groups(metrics)
        return Batch(samples, s.lr, metrics)

    def _explain_flat_groups(self, metrics: dict[str, float]) -> None:
        self._flat_updates = self._flat_updates + 1 if metrics["flat_groups"] >= _FLAT_SHARE else 0
        if self._flat_updates == _FLAT_UPDATES:
            advice = (
                "The tasks are mostly solved: add harder ones, or stop."
                if metrics["success"] > 0.5
                else "The tasks are rarely solved: add demonstrations or easier tasks, or raise rl.group_size."
            )
            log.warning(
                "rl: nearly every group's rollouts keep earning equal rewards, so little is learned. %s", advice
            )

    def save(self, folder: Path) -> dict[str, Any]:
        def part(value: str | Screenshot) -> Any:
            return value if isinstance(value, str) else {"image": store_screenshot(folder, value)}

        def step(g: Generation) -> dict[str, Any]:
            return vars(g) | {"prompt": [[message.role, [part(p) for p in message.parts]] for message in g.prompt]}

        replay = [vars(t) | {"steps": [step(g) for g in t.steps]} for t in self._replay.items]
        return {"curriculum": self._curriculum.state(), "replay": replay, "flat_updates": self._flat_updates}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        @cache
        def image(name: str) -> Screenshot:
            screenshot = Screenshot((folder / name).read_bytes())
            screenshot.digest = Path(name).stem  # a resized screenshot's identity is not that of its pixels
            return screenshot

        def step(g: dict[str, Any]) -> Generation:
            prompt = [
                Message(role, tuple(p if isinstance(p, str) else image(p["image"]) for p in parts))
                for role, parts in g["prompt"]
            ]
            return Generation(tuple(prompt), tuple(g["tokens"]), tuple(g["logprobs"]), g["version"])

        self._replay.items = [
            Trajectory(tuple(map(step, t["steps"])), t["advantage"], t["group"]) for t in state["replay"]
        ]
        self._curriculum.restore(state["curriculum"])
        self._flat_updates = state["flat_updates"]


def _trajectory(episode: Episode, advantage: float, group: int) -> Trajectory:
    return Trajectory(tuple(step.reply.generation for step in episode.steps if step.reply.generation), advantage, group)


def _episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    scored = [episode for episode in episodes if episode.reward is not None]
    return {
        "success": fmean(episode.success for episode in scored),
        "episodes": len(scored),
        "env_errors": len(episodes) - len(scored),
        "mean_steps": fmean(len(episode.steps) for episode in scored),
        "invalid": fmean(episode.stop == StopReason.INVALID_REPLY for episode in scored),
    }
