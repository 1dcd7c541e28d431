"""The `plan` command."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tapwise.cli.options import Sets, overrides_of, recipe_names

app = typer.Typer()


@app.command()
def plan(
    recipe: Annotated[str, Argument(help="A TOML file or a built-in name.", autocompletion=recipe_names)],
    sets: Sets = None,
    gpu_memory: Annotated[
        float | None, Option(metavar="GIB", help="Of one GPU. By default this machine's, or 24 if it has none.")
    ] = None,
    gpus: Annotated[int | None, Option(min=1, help="Shard over so many GPUs, as learner.processes does.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Say whether a recipe fits in a GPU's memory. It needs no GPU and no weights."""
    from tapwise.training.plan import plan

    found = plan(recipe, overrides_of(sets), gpu_memory, gpus)
    print(json.dumps(found) if as_json else "\n".join(_lines(found)))


def _lines(found: dict[str, Any]) -> list[str]:
    from tapwise.training.plan.verdict import as_flags

    phases, changes = found["phases"], found["changes"]
    names = dict.fromkeys(name for parts in phases.values() for name in parts)
    rows = [["GiB", *phases]]
    rows += [[name, *(f"{parts[name]:.2f}" if name in parts else "" for parts in phases.values())] for name in names]
    rows += [["total", *(f"{sum(parts.values()):.2f}" for parts in phases.values())]]
    lines = [(name.ljust(20) + "".join(cell.rjust(10) for cell in cells)).rstrip() for name, *cells in rows]
    place = "the fullest GPU" if found["processes"] > 1 else "one GPU"
    lines += [
        "",
        f"The peak on {'the CPU' if found['device'] == 'cpu' else place} is about {found['peak_gib']:.1f} GiB. "
        f"It {'fits' if found['fits'] else 'does not fit'} in {found['memory_gib']:.1f} GiB.",
    ]
    if found["servers"]:
        lines += ["The servers that sample are not counted."]
    if changes:
        lines += ["", "The peak with each of these changes, and those above it:"]
        lines += [f"{change['peak_gib']:8.1f} GiB  {as_flags(change['set'])}" for change in changes]
    if not any(one["fits"] for one in (found, *changes)):
        lines += ["", "It needs a smaller model, a smaller teacher or judge, or more memory."]
    return lines
