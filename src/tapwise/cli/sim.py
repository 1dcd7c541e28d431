"""The `sim` command."""

import typer

app = typer.Typer()
