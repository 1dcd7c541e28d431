"""The `androidlab` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tapwise.cli.options import tables_of

app, _commands = typer.Typer(), typer.Typer(help="Prepare training on AndroidLab's apps.", no_args_is_help=True)
app.add_typer(_commands, name="androidlab")


@_commands.command()
def goals(
    checkout: Annotated[Path, Option(help="A checkout of Android-Lab or MobileRL.")],
    url: Annotated[str, Option(help="The base URL of an OpenAI-compatible server.")],
    model_name: Annotated[str, Option(help="The model's name on its server.")],
    out: Annotated[Path, Option(help="The JSONL file to write, for env.options.goals.")],
    train: Annotated[int, Option(min=1, max=100_000, help="Goals to train on.")] = 1103,
    validation: Annotated[int, Option(min=0, max=100_000, help="Goals to choose checkpoints on.")] = 256,
    seed: int = 0,
    sets: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as policy.api_key_env=MY_KEY.")
    ] = None,
) -> None:
    """Have a served model write goals that are not among the benchmark's tasks."""
    from tapwise.evaluation.androidlab_goals import generate_goals

    options = tables_of(sets, policy={"model_name": model_name})["policy"]
    for name, count in generate_goals(checkout, url, out.expanduser(), train, validation, seed, options).items():
        typer.echo(f"{name}: {count}")
