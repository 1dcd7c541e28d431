"""Gathers what a run needs, and finds what is wrong with it before training starts."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tapwise.core import ConfigError, DataError, Episode, Task
from tapwise.core.files import atomic
from tapwise.core.seeds import draw_tasks
from tapwise.core.types import Prompt
from tapwise.data import read_episodes
from tapwise.dialects import DialectSettings, make_dialect
from tapwise.evaluation.live import play
from tapwise.policies.scripted import SCRIPTS, ScriptedPolicy
from tapwise.rollout.pool import Pool
from tapwise.training.dataset import Example, episodes_of, read_examples, refuse_overlap
from tapwise.training.recipe import DataFile, Recipe
from tapwise.training.run_folder import DEMONSTRATIONS, EPISODES
from tapwise.training.stage import Context

if TYPE_CHECKING:
    from tapwise.models.vlm import Vlm

log = logging.getLogger(__name__)


def load_files(recipe: Recipe, pool: Pool) -> list[Example]:
    """The steps of the recipe's episode files, checked before any model loads."""
    if recipe.data.demonstrations and not hasattr(pool.envs[0], "expert"):
        raise ConfigError(
            f"data.demonstrations needs an expert() method, which {recipe.env.name} lacks; use data.files"
        )
    examples = [example for file in recipe.data.files for example in read_examples(file)]
    episodes, tasks = episodes_of(examples), []
    held_out = [
        episode
        for path in recipe.eval.held_out
        for episode in read_episodes(Path(path).expanduser(), check_images=False)
    ]
    if not all(episode.task and episode.env for episode in episodes):
        tasks = draw_tasks(pool.budgets, "test", recipe.eval.episodes, recipe.seed)
        tasks += draw_tasks(pool.budgets, "validation", recipe.eval.validation_episodes, recipe.seed)
    refuse_overlap(episodes, held_out, _starts(pool, tasks))
    has_reasons = recipe.data.demonstrations or any(example.step.reply.thought for example in examples)
    if "reason" in recipe.stages and recipe.reason.teacher == "expert" and not has_reasons:
        raise ConfigError(
            "the teacher 'expert' repeats recorded thoughts, and data.files hold none; set reason.teacher to a model"
        )
    return examples


def _starts(pool: Pool, tasks: Sequence[Task]) -> list[Episode]:
    return pool.run(ScriptedPolicy("noop"), [(task, 0) for task in tasks])


def first_prompts(context: Context) -> list[Prompt]:
    """The opening prompt of one training instance of each template."""
    tasks = draw_tasks(context.pool.budgets, "train", len(context.pool.budgets), "probe")
    return [context.dialect.prompt(e.steps[0].observation, ()) for e in _starts(context.pool, tasks) if e.steps]


def load_context(recipe: Recipe, pool: Pool, examples: list[Example], out: Path) -> Context:
    from tapwise.learner.memory import rehearse
    from tapwise.models.folders import find
    from tapwise.models.vlm import Vlm

    if "reason" in recipe.stages and recipe.reason.teacher not in SCRIPTS:
        find(recipe.reason.teacher)
    vlm = Vlm(recipe.model, recipe.seed)
    dialect = make_dialect(
        DialectSettings.recorded(vlm.folder, "dialect").model_copy(update=recipe.dialect.model_dump(exclude_unset=True))
    )
    context = Context(recipe, vlm, dialect, pool, examples, out)
    _refuse_long(context)
    longest = max(first_prompts(context), key=vlm.encoder.length)
    if (length := vlm.encoder.length(longest)) > recipe.model.max_prompt_tokens:
        raise ConfigError(_too_long(f"a first prompt of {recipe.env.name}", length, vlm))
    tokens = rehearse(vlm, longest, reference="rl" in recipe.stages and recipe.rl.kl > 0)
    runtime = ", ".join(vlm.runtime().values())
    log.info("%s: %s; the largest micro-batch, %d tokens, fits in memory", recipe.model.path, runtime, tokens)
    return context


def record_demonstrations(context: Context) -> None:
    """Add the expert's episodes to the context's examples. They are recorded once for each run."""
    recipe, folder = context.recipe, context.out / DEMONSTRATIONS
    if not recipe.data.demonstrations:
        return
    if not folder.exists():
        tasks = draw_tasks(context.pool.budgets, "train", recipe.data.demonstrations, recipe.seed, "demonstrations")
        with atomic(folder) as partial:
            partial.mkdir()
            play(context.pool, ScriptedPolicy("expert"), tasks, "demonstrations", partial / EPISODES)
    context.examples.extend(read_examples(DataFile(path=str(folder))))
    _refuse_long(context)


def _refuse_long(context: Context) -> None:
    vlm = context.vlm
    for example in context.examples:
        if (length := vlm.encoder.length(example.prompt(context.dialect))) > vlm.settings.max_prompt_tokens:
            raise DataError(_too_long(example.name, length, vlm))
        if (length := len(vlm.encoder.encode_reply(example.label(context.dialect)))) > vlm.settings.max_reply_tokens:
            raise DataError(f"{example.name}: its action takes {length} tokens; raise model.max_reply_tokens")


def _too_long(name: str, length: int, vlm: "Vlm") -> str:
    return (
        f"{name} takes {length} tokens, more than model.max_prompt_tokens = {vlm.settings.max_prompt_tokens}. "
        "Prompts are never cut: raise the limit, or lower dialect.max_pixels or dialect.history"
    )
