"""The `judge` command."""

import typer

app = typer.Typer()
