"""Scores the model in training: live, on recorded episodes, or both."""

from pathlib import Path
from typing import Any

from tapwise.core import Episode, Task
from tapwise.core.seeds import Split
from tapwise.data.writing import append_episodes
from tapwise.evaluation.live import play
from tapwise.evaluation.recorded import SopSettings, replay_once
from tapwise.evaluation.sop_scores import Replayed, sop_scores
from tapwise.rollout.pool import Pool
from tapwise.training.recipe import Recipe
from tapwise.training.run_folder import EVALUATION, SOP_EVALUATION
from tapwise.training.stage import Context


def scored_tasks(recipe: Recipe, pool: Pool, split: Split) -> list[Task]:
    count, least = (recipe.eval.episodes, 300) if split == "test" else (recipe.eval.validation_episodes, 60)
    return pool.draw(split, count or pool.whole_passes(split, least), recipe.seed)


def validation_measure(context: Context, stage: str) -> str | None:
    """A stage that learns from recordings is judged on recordings, where there are some."""
    if stage != "rl" and "validation" in context.recorded:
        return "SOP score"
    return "success" if context.recipe.eval.live else None


def validate(context: Context, stage: str) -> dict[str, float]:
    """The measure as `validation` and, where partial credit makes it differ, the mean score."""
    if validation_measure(context, stage) != "success":
        return {"validation": _sop(context, "validation", stage, None)["score"]}
    scores = _live(context, "validation", stage, None)
    partial = {"validation_score": scores["mean_score"]} if scores["mean_score"] != scores["success"] else {}
    return {"validation": scores["success"]} | partial


def test(context: Context, stage: str) -> dict[str, Any]:
    scores: dict[str, Any] = {"success": None, "episodes": 0}
    if context.recipe.eval.live:
        scores = _live(context, "test", stage, context.out / EVALUATION)
    if "test" in context.recorded:
        scores["sop"] = _sop(context, "test", stage, context.out / SOP_EVALUATION)
    return scores


def _live(context: Context, split: Split, stage: str, path: Path | None) -> dict[str, Any]:
    tasks = scored_tasks(context.recipe, context.pool, split)
    return play(context.pool, context.policy(), tasks, f"{stage}: {split}", path, stage=stage)


def _sop(context: Context, split: Split, stage: str, path: Path | None) -> dict[str, Any]:
    recorded, results = context.recorded[split], list[Replayed]()

    def keep(index: int, episode: Episode) -> None:
        results.append(Replayed.judged(recorded[index], episode))
        if path:
            append_episodes(path, [episode], stage=stage)

    settings = SopSettings(rule=context.recipe.eval.rule, max_workers=context.recipe.env.size)
    replay_once(recorded, range(len(recorded)), context.policy(), settings, keep, context.pool.runner)
    return sop_scores(results) | {"rule": settings.rule}
