"""Plays a policy on fresh instances and keeps what happened."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tapwise.core import ConfigError, Task
from tapwise.core.files import write_json
from tapwise.core.progress import progress_bar
from tapwise.core.seeds import SEEDS, Split, derive_seed, draw_tasks
from tapwise.core.settings import suggest
from tapwise.data.writing import append_episodes
from tapwise.envs.settings import EnvSettings
from tapwise.evaluation.scores import Outcome, summarise, versions
from tapwise.policies import load_policy
from tapwise.policies.base import Policy
from tapwise.policies.settings import PolicyOptions
from tapwise.rollout.pool import Pool

_WAVES = 8  # episodes held in memory for each device


def play(
    pool: Pool, policy: Policy, tasks: Sequence[Task], label: str, path: Path | None, **fields: Any
) -> dict[str, Any]:
    """One episode of each task, appended to `path` with `fields`. Returns the scores."""
    outcomes: list[Outcome] = []
    size = _WAVES * pool.settings.size
    with progress_bar(label, len(tasks)) as bar:
        for start in range(0, len(tasks), size):
            jobs = [(task, derive_seed(task.template, task.seed, "play")) for task in tasks[start : start + size]]
            episodes = pool.run(policy, jobs, bar.advance)
            if path:
                append_episodes(path, episodes, **fields)
            outcomes += map(Outcome.of, episodes)
    return summarise(outcomes)


def evaluate(
    policy: str,
    out: Path | str,
    env: str | dict[str, Any] = "sim",
    episodes: int = 120,
    seed: int = 0,
    split: Split = "test",
    temperature: float = 0,
    options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `episodes.jsonl`, the screenshots and `summary.json` to `out`, and return the summary.

    `env` is an environment's name or a recipe's `[env]` table. With `split="train"` the output is training data.
    `options` are the policy's, such as `dialect` and `model_name`.
    """
    out, settings = Path(out), EnvSettings.parse({"name": env} if isinstance(env, str) else env, "env")
    if split not in SEEDS:
        raise ConfigError(f"unknown split {split!r}, {suggest(split, SEEDS)}")
    if not (1 <= episodes <= 10**7 and 0 <= temperature < 1e6):
        raise ConfigError("episodes must be from 1 to 10,000,000, and the temperature at least 0")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is not an empty folder; choose another, or remove it")
    with Pool(settings) as pool:
        agent = load_policy(policy, temperature, options=PolicyOptions.parse(options or {}, "policy"))
        out.mkdir(parents=True, exist_ok=True)
        scores = play(pool, agent, draw_tasks(pool.budgets, split, episodes, seed), split, out / "episodes.jsonl")
    summary = {
        "format_version": 1,
        **scores,
        "split": split,
        "seed": seed,
        "env": settings.model_dump(),
        "step_limits": pool.budgets,
        "policy": agent.describe(),
        "versions": versions(),
    }
    write_json(out / "summary.json", summary)
    return summary
