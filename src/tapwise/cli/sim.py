"""The `sim` command."""

import time
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

import typer
from typer import Option

from tapwise.cli.options import overrides_of
from tapwise.core import ConfigError

app = typer.Typer()


@app.command()
def sim(
    adb_port: Annotated[int | None, Option(help="Serve adb on this port of 127.0.0.1; 0 takes a free one.")] = None,
    devices: Annotated[int, Option(min=1, help="How many phones.")] = 1,
    width: int = 128,
    height: int = 256,
    suite: Annotated[str, Option(help="The simulator's task suite.")] = "starter",
    task: Annotated[str | None, Option(help="Start every phone on this template, such as contacts.add.")] = None,
    seed: Annotated[int, Option(help="Of the faults, and of the first phone's task; each next phone adds 1.")] = 0,
    fault: Annotated[
        list[str] | None,
        Option(metavar="NAME=RATE", help="slow, drop, cut, offline, failed_dump, stale_dump or episodes: drop=0.01."),
    ] = None,
) -> None:
    """Serve simulated phones to any adb client, until Ctrl-C."""
    from tapwise.core.progress import console
    from tapwise.core.settings import suggest
    from tapwise.sim.adb import AdbServer, Faults

    if adb_port is None:
        raise ConfigError("give --adb-port, as in `tapwise sim --adb-port 5038`")
    settings: dict[str, Any] = {"seed": seed} | overrides_of(fault)
    names = [field.name for field in fields(Faults)]
    for name in settings:
        if name not in names:
            raise ConfigError(f"unknown fault setting {name!r}, {suggest(name, names)}")
    server = AdbServer(adb_port, devices, width, height, Faults(**settings), suite)
    lines = [
        f"{serial}\t{device.reset(task, seed + index)}" if task is not None else serial
        for index, (serial, device) in enumerate(server.devices.items())
    ]
    with suppress(KeyboardInterrupt), server:
        print(f"127.0.0.1:{server.port}", *lines, sep="\n", flush=True)
        console.print(f"Try `adb -P {server.port} devices`. Ctrl-C stops the server.")
        while True:
            time.sleep(3600)
    if counts := server.injected:
        print("faults injected: " + ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items())))
