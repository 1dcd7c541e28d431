"""Groups from live devices, with AdaGRPO's parts: SPA, replay, pruning and FCF."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from tapwise.algorithms.credit import Rollout, Trajectory, prune_negatives, shaped_rewards
from tapwise.algorithms.curriculum import Curriculum
from tapwise.algorithms.replay import PositiveReplay
from tapwise.core import Episode, Screenshot
from tapwise.core.seeds import derive_seed
from tapwise.core.types import Generation, Message
from tapwise.data.writing import store_screenshot
from tapwise.training.rl import Group
from tapwise.training.run_folder import failure_history
from tapwise.training.stage import Context

log = logging.getLogger(__name__)


class Online:
    name, exhausted = "rl", False

    def __init__(self, context: Context) -> None:
        self._context, self._seed = context, context.recipe.seed
        self.settings = s = context.recipe.rl
        self._replay = PositiveReplay(s.replay_size, s.replay_kappa, s.replay_gamma)
        self._curriculum = Curriculum(context.pool.draw("train", s.tasks, self._seed, "rl"), self._seed, s.fcf)
        self._mixed: dict[str, float] = {}

    def play(self, update: int, first: int, count: int) -> list[Group]:
        context, s = self._context, self.settings
        if not (update or first) and s.fcf and s.fcf_history:
            shared = self._curriculum.inherit(failure_history(s.fcf_history))
            log.info("rl: %d failing tasks of rl.fcf_history are in this pool; pools of one seed share tasks", shared)
        tasks = self._curriculum.draw(count)
        jobs = [
            (task, derive_seed(self._seed, "rl", update, g, i))
            for g, task in enumerate(tasks, first)
            for i in range(s.group_size)
        ]
        policy = context.policy(s.temperature)
        episodes = context.pool.run(policy, jobs, judging="all" if context.recipe.judge.reward else "unchecked")
        groups = []
        for g, task in enumerate(tasks):
            played = episodes[g * s.group_size : (g + 1) * s.group_size]
            if scored := [episode for episode in played if episode.reward is not None]:
                self._curriculum.report(task, any(episode.success for episode in scored))
            rollouts = [
                Rollout(episode.steps, (*[0.0] * (len(episode.steps) - 1), reward) if episode.steps else ())
                for episode, reward in zip(scored, shaped_rewards(scored, s.spa, s.spa_alpha), strict=True)
            ]
            groups.append(Group(played, rollouts))
        return groups

    def mix(self, fresh: list[Trajectory], update: int) -> list[Trajectory]:
        s = self.settings
        replayed = self._replay.exchange(fresh) if s.replay else []
        batch = fresh + replayed
        if s.prune_negatives:
            batch = prune_negatives(batch, s.negatives_per_positive, Random(derive_seed(self._seed, "prune", update)))
        self._mixed = {"replayed": len(replayed), "pruned": len(fresh) + len(replayed) - len(batch)}
        return batch

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        tasks = {f"tasks_{name}": count for name, count in self._curriculum.counts().items()}
        return {**self._mixed, "replay_buffer": len(self._replay.items), "epoch": self._curriculum.epoch, **tasks}

    def save(self, folder: Path) -> dict[str, Any]:
        def part(value: str | Screenshot) -> Any:
            return value if isinstance(value, str) else {"image": store_screenshot(folder, value)}

        def step(g: Generation) -> dict[str, Any]:
            return vars(g) | {"prompt": [[message.role, [part(p) for p in message.parts]] for message in g.prompt]}

        replay = [vars(t) | {"steps": [step(g) for g in t.steps]} for t in self._replay.items]
        return {"curriculum": self._curriculum.state(), "replay": replay}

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

        self._replay.items = [Trajectory(**t | {"steps": tuple(map(step, t["steps"]))}) for t in state["replay"]]
        self._curriculum.restore(state["curriculum"])
