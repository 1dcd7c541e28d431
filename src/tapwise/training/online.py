"""Groups from live devices, with AdaGRPO's parts: SPA, replay, pruning and FCF."""

import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from tapwise.algorithms import own
from tapwise.algorithms.credit import Rollout, Trajectory, prune_negatives, shaped_rewards
from tapwise.algorithms.curriculum import PATIENCE, Curriculum, hopeless
from tapwise.algorithms.replay import PositiveReplay
from tapwise.core import Episode, Screenshot, Task
from tapwise.core.seeds import derive_seed
from tapwise.core.types import Generation, Message
from tapwise.data.writing import store_screenshot
from tapwise.rollout.pool import Started
from tapwise.training.rl import Group
from tapwise.training.run_folder import failure_history
from tapwise.training.stage import Context

log = logging.getLogger(__name__)


class Online:
    """With `max_staleness`, later updates' episodes are started early, and play on while the learner works."""

    name, spent = "rl", 0.0

    def __init__(self, context: Context) -> None:
        self._context, self._seed = context, context.recipe.seed
        self.settings = s = context.recipe.rl
        self._replay = PositiveReplay(s.replay_size, s.replay_kappa, s.replay_gamma)
        self._curriculum = Curriculum(context.pool.draw("train", s.tasks, self._seed, "rl"), self._seed, s.fcf)
        self._mixed: dict[str, float] = {}
        self._spa_cuts = 0  # this update's successes whose reward SPA cut
        self._solved, self._unsolved = set[Task](), Counter[Task]()  # the latter counts rollouts
        self._policy = context.engine.policy(s.temperature)
        self._ahead = deque[tuple[list[Task], Started]]()  # for the next updates
        self._owed = deque[list[Task]]()  # drawn ahead before the run was resumed, and so not yet played
        self._versions = deque[int](maxlen=s.max_staleness + 1)  # of the weights, as each of the last updates began
        context.stack.callback(self.stop)
        if s.fcf and not s.fcf_history and s.updates <= (idle := PATIENCE * math.ceil(s.tasks / s.groups)):
            log.info("rl: FCF would act after update %d, so it will not in this run; lower rl.tasks if it should", idle)

    def stop(self) -> None:
        for _, started in self._ahead:
            self._context.pool.cancel(started)

    def _start(self, update: int, first: int, count: int) -> tuple[list[Task], Started]:
        context = self._context
        tasks = self._owed.popleft() if self._owed and not first else self._curriculum.draw(count)
        jobs = [
            (task, derive_seed(self._seed, "rl", update, g, i))
            for g, task in enumerate(tasks, first)
            for i in range(self.settings.group_size)
        ]
        return tasks, context.pool.start(self._policy, jobs, "all" if context.recipe.judge.reward else "unchecked")

    def play(self, update: int, first: int, count: int) -> list[Group]:
        context, s = self._context, self.settings
        if not (update or first) and s.fcf and s.fcf_history:
            shared = self._curriculum.inherit(failure_history(s.fcf_history))
            log.info("rl: %d failing tasks of rl.fcf_history are in this pool; pools of one seed share tasks", shared)
        context.publish()
        if not first:
            self._spa_cuts = 0
            self._versions.append(context.vlm.version)
        tasks, started = self._ahead.popleft() if self._ahead and not first else self._start(update, first, count)
        for later in range(update + 1 + len(self._ahead), min(update + 1 + s.max_staleness, s.updates)):
            self._ahead.append(self._start(later, 0, s.groups))
        episodes, groups = context.pool.finish(started), []
        for g, task in enumerate(tasks):
            played = episodes[g * s.group_size : (g + 1) * s.group_size]
            scored = [episode for episode in played if episode.reward is not None]
            groups.append(Group(played, rollouts := self._rollouts(scored)))
            if scored:
                self._report(task, scored, rollouts)
        return groups

    def _rollouts(self, scored: Sequence[Episode]) -> list[Rollout]:
        s = self.settings
        if s.reward:
            return own.rollouts(s.reward, scored)
        rewards = shaped_rewards(scored, s.spa, s.spa_alpha)
        self._spa_cuts += sum(0 < reward < 1 for reward in rewards)
        return [
            Rollout(episode.steps, (*[0.0] * (len(episode.steps) - 1), reward) if episode.steps else ())
            for episode, reward in zip(scored, rewards, strict=True)
        ]

    def _report(self, task: Task, scored: Sequence[Episode], rollouts: Sequence[Rollout]) -> None:
        solved = any(episode.success for episode in scored)
        self._curriculum.report(task, solved or not hopeless([sum(rollout.rewards) for rollout in rollouts]))
        if solved:
            self._solved.add(task)
            del self._unsolved[task]
        elif task not in self._solved:
            self._unsolved[task] += len(scored)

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
        metrics = self._mixed | {"replay_buffer": len(self._replay.items), "epoch": self._curriculum.epoch} | tasks
        metrics |= {"spa_cuts": self._spa_cuts, "unsolved_rollouts": self._unsolved.total()}
        if self.settings.max_staleness:
            oldest = min(g.version for episode in episodes for step in episode.steps if (g := step.reply.generation))
            metrics["staleness"] = sum(version > oldest for version in self._versions)
        return metrics | {f"pool_{name}": count for name, count in self._context.pool.health().items()}

    def save(self, folder: Path) -> dict[str, Any]:
        def part(value: str | Screenshot) -> Any:
            return value if isinstance(value, str) else {"image": store_screenshot(folder, value)}

        def step(g: Generation) -> dict[str, Any]:
            return vars(g) | {"prompt": [[m.role, [part(p) for p in m.parts], m.thinking] for m in g.prompt]}

        replay = [vars(t) | {"steps": [step(g) for g in t.steps]} for t in self._replay.items]
        ahead = [[astuple(task) for task in tasks] for tasks in (*(tasks for tasks, _ in self._ahead), *self._owed)]
        return {
            "curriculum": self._curriculum.state(),
            "replay": replay,
            "ahead": ahead,
            "solved": sorted(map(astuple, self._solved)),
            "unsolved": [[*astuple(task), count] for task, count in self._unsolved.items()],
        }

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        @cache
        def image(name: str) -> Screenshot:
            screenshot = Screenshot((folder / name).read_bytes())
            screenshot.digest = Path(name).stem  # a resized screenshot's identity is not that of its pixels
            return screenshot

        def step(g: dict[str, Any]) -> Generation:
            prompt = [
                Message(role, tuple(p if isinstance(p, str) else image(p["image"]) for p in parts), *thinking)
                for role, parts, *thinking in g["prompt"]
            ]
            return Generation(tuple(prompt), tuple(g["tokens"]), tuple(g["logprobs"]), g["version"])

        self._replay.items = [Trajectory(**t | {"steps": tuple(map(step, t["steps"]))}) for t in state["replay"]]
        self._curriculum.restore(state["curriculum"])
        self._owed = deque([Task(*task) for task in tasks] for tasks in state["ahead"])
        self._solved = {Task(*task) for task in state["solved"]}
        self._unsolved = Counter({Task(template, seed): count for template, seed, count in state["unsolved"]})
