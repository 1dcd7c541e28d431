"""The `command` commands."""

import typer

command = typer.Typer(help="Print a UI-S1 or verl command line. Nothing is started.", no_args_is_help=True)
