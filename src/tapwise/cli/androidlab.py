"""The `androidlab` command."""

import typer

app = typer.Typer()
