"""The `devices` command."""

import typer

app = typer.Typer()
