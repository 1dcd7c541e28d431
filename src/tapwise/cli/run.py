"""The `run` command."""

import typer

app = typer.Typer()
