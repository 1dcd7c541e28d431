"""The `sop` command. It takes the flags of UI-S1's evaluator, with underscores or hyphens."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tapwise.cli.options import (
    CoordinateSetting,
    DialectName,
    ModelName,
    PolicySets,
    SkipBad,
    SwipeSetting,
    SystemPrompt,
    Temperature,
    policy_table,
    tables_of,
)
from tapwise.core import ConfigError

RELEASED_URL = "http://localhost:8000/v1"


def _flag(name: str, help: str, **options: Any) -> Any:
    return Option(f"--{name}", f"--{name.replace('-', '_')}", help=help, **options)


def sop(
    jsonl_file: Annotated[Path, _flag("jsonl-file", "The recorded episodes.")],
    output_dir: Annotated[Path, _flag("output-dir", "The same command again resumes in it.")],
    policy: Annotated[
        str | None,
        Option(
            help="A model folder or hub id, a base URL, expert, random or noop. "
            f"With --model-name alone: {RELEASED_URL}, in the ui-s1 dialect."
        ),
    ] = None,
    model_name: ModelName = None,
    dialect: DialectName = None,
    system_prompt: SystemPrompt = None,
    image_root: Annotated[Path | None, _flag("image-root", "Where to find the screenshots.")] = None,
    rule: Annotated[str, Option(help="strict, word-f1, ui-s1-eval or ui-s1-train.")] = "strict",
    mode: Annotated[str, Option(help="sop, or step: ask every step, with the expert's history.")] = "sop",
    instructions: Annotated[str, Option(help="high, or low: also show each step's own instruction.")] = "high",
    swipes: SwipeSetting = "auto",
    coordinates: CoordinateSetting = "auto",
    skip_unreadable: SkipBad = False,
    images: Annotated[
        int | None, _flag("n-history-image-limit", "Screenshots in a prompt, the current one included.", min=1)
    ] = None,
    max_workers: Annotated[int, _flag("max-workers", "Episodes in flight.", min=1)] = 4,
    temperature: Temperature = 0,
    sets: PolicySets = None,
) -> None:
    """Score a policy on recorded episodes."""
    from tapwise import evaluation

    if policy is None:
        if model_name is None:
            raise ConfigError("name what to score with --policy, or a served model with --model-name")
        policy, dialect = RELEASED_URL, dialect or "ui-s1"
    tables = tables_of(([f"dialect.images={images}"] if images else []) + (sets or []), dialect={}, policy={})
    summary = evaluation.sop(
        jsonl_file,
        policy,
        output_dir,
        image_root,
        policy_table(tables, model_name, dialect, system_prompt),
        rule=rule.lower(),
        mode=mode.lower(),
        instructions=instructions.lower(),
        swipes=swipes,
        coordinates=coordinates,
        skip_unreadable=skip_unreadable,
        temperature=temperature,
        max_workers=max_workers,
    )
    _show(summary)


def _show(summary: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    names = {"pg": "PG", "tsr": "TSR", "score": "Score"}
    scores, actions = Table("measure", "value", "95% interval", "out of"), Table("action", "steps", "type", "exact")
    for key, interval in summary["intervals"].items():
        unit = "episodes" if key in names else "grounding_steps" if key == "grounding_accuracy" else "steps"
        cells = f"{summary[key]:.3f}", "{:.3f} to {:.3f}".format(*interval), f"{summary[unit]} {unit.split('_')[-1]}"
        scores.add_row(names.get(key, key.replace("_", " ")), *cells)
    for name, row in summary["by_action"].items():
        actions.add_row(name, str(row["steps"]), f"{row['type_accuracy']:.3f}", f"{row['accuracy']:.3f}")
    counts = {
        "invalid replies": summary["invalid_replies"],
        "prompts too long": summary["stop_reasons"].get("prompt_too_long", 0),
        "episodes skipped": len(summary["skipped"]),
    }
    note = f"rule {summary['rule']}, swipes {summary['swipes']}; " + ", ".join(
        f"{count} {name}" for name, count in counts.items()
    )
    Console(markup=False, highlight=False).print(scores, actions, note)
