"""The `data` commands that read and convert files."""

import typer

data = typer.Typer(help="Work with episode files.", no_args_is_help=True)
