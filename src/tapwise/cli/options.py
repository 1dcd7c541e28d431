"""The options and tables that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from tapwise.core import ConfigError

Out = Annotated[Path, Option(help="The output folder.")]
EnvName = Annotated[str, Option("--env", help="sim, miniwob or module:attribute.")]
Suite = Annotated[str | None, Option(help="The simulator's task suite.")]
PolicyName = Annotated[str, Option("--policy", help="A model folder or hub id, pocket, expert, random or noop.")]
Episodes = Annotated[int, Option(min=1, help="Spread evenly over the templates.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as rl.updates=50.")
]
EnvSets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change an env key, such as env.devices=64.")
]


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    """Values are TOML; what is not is taken as text, so paths need no quotes."""
    overrides = {}
    for assignment in assignments or []:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise ConfigError(f"--set takes KEY=VALUE, not {assignment!r}")
        try:
            overrides[key] = tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}")[
                "value"
            ]
        except (ValueError, RecursionError):
            overrides[key] = text
    return overrides


def env_table(name: str, suite: str | None, assignments: list[str] | None) -> dict[str, Any]:
    from tapwise.core.settings import assign

    table = {
        "env": {
            "name": name,
            "options": {"suite": suite} if suite else {},
            **({"devices": 64} if name == "sim" else {}),
        }
    }
    assign(table, overrides_of(assignments))
    if others := table.keys() - {"env"}:
        raise ConfigError(f"--set takes keys that start with 'env.' here, not {others.pop()!r}")
    return table["env"]


def show(rows: list[dict[str, Any]], heading: str) -> None:
    table = Table(
        heading, "success", "95% interval", "episodes", "device errors", *(["seconds"] if "seconds" in rows[0] else [])
    )
    for row in rows:
        cells = [
            row["name"],
            f"{row['success']:.3f}",
            "{:.3f} to {:.3f}".format(*row["interval"]),
            row["episodes"],
            row["env_errors"],
        ]
        table.add_row(*map(str, cells), *([f"{row['seconds']:.0f}"] if "seconds" in row else []))
    Console(markup=False).print(table)
