"""The `devices` commands."""

import sys
from typing import Annotated

import typer
from typer import Option

app = typer.Typer()
devices = typer.Typer(help="The emulator containers that tapwise started.", no_args_is_help=True)
app.add_typer(devices, name="devices")


@devices.command("list")
def list_containers() -> None:
    """Show each one, and whether the process that started it is alive."""
    from rich.console import Console
    from rich.table import Column, Table

    from tapwise.envs.emulators import engine

    with engine.connect() as client:
        found = engine.listed(client)
    table = Table(*(Column(name, overflow="fold") for name in ("container", "image", "state", "port", "owner")))
    for one in found:
        table.add_row(one.name, one.image, one.state, str(one.port), f"{one.owner} ({one.process})")
    Console(markup=False).print(table if found else "tapwise has no containers")


@devices.command()
def clean(
    everything: Annotated[bool, Option("--all", help="Also those of running processes and other machines.")] = False,
) -> None:
    """Remove the ones that a crash left behind. Other containers are never touched."""
    from tapwise.envs.emulators import engine

    removed, spared = engine.clean(everything)
    for one in removed:
        print(f"removed {one.name}")
    if not removed:
        print("nothing to remove")
    for one in spared:
        reason = "is alive" if one.owner == "alive" else "is on another machine"
        print(f"spared {one.name}, whose process {one.process} {reason}; --all removes it", file=sys.stderr)
