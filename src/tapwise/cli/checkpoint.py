"""The `checkpoint` commands."""

import typer

checkpoint = typer.Typer(help="Merge, test and upload checkpoints.", no_args_is_help=True)
