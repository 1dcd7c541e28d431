"""Prints the scores of an evaluation or of a run's stages."""

from collections.abc import Mapping, Sequence
from typing import Any

_MEASURES = {"success": "success", "sub_sr": "Sub-SR", "rrr": "RRR", "ror": "ROR"}
_LOSSES = {"server_errors": "server errors", "no_verdict": "no verdict", "starts_solved": "start solved"}


def show(rows: list[dict[str, Any]], heading: str) -> None:
    """A line for each row, then the last one's breakdowns."""
    last, losses = rows[-1], [key for key in _LOSSES if any(row.get(key) for row in rows)]
    partial = any(row.get("mean_score", row["success"]) != row["success"] for row in rows if row["episodes"])
    _print([{heading: row["name"]} | _cells(row, losses, partial) for row in rows])
    if sop := last.get("sop"):
        print(f"PG, TSR and Score: {sop['episodes']} recorded episodes, rule {sop['rule']}")
    for key in ("app", "difficulty"):
        _print([{key: name} | own for name, own in last.get(f"by_{key}", {}).items()])
    benchmark = last.get("benchmark", {})
    _print([{"unseen": kind} | own for kind in ("instances", "templates") if (own := benchmark.get(f"unseen_{kind}"))])
    if "published" in benchmark:
        ours = {"agent": "this run", "success": last["success"]} | benchmark
        measures = {key: title for key, title in _MEASURES.items() if key in ours}
        _print(
            [
                {benchmark["name"]: row["agent"]} | {title: row.get(key, "") for key, title in measures.items()}
                for row in (ours, *benchmark["published"])
            ]
        )
        caution = "" if benchmark["standard_suite"] else " This run is not comparable: see standard_suite in the docs."
        print(f"The other rows are published figures; summary.json has their sources.{caution}")


def _cells(row: dict[str, Any], losses: list[str], partial: bool) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    if row["episodes"]:
        cells = {"success": row["success"], "95% interval": "{:.3f} to {:.3f}".format(*row["interval"])}
        cells |= {"mean score": row.get("mean_score", "")} if partial else {}
        cells["episodes"] = row["episodes"]
        cells |= {} if "sop" in row else {"device errors": row["env_errors"]}
        cells |= {_LOSSES[key]: row.get(key, 0) for key in losses}
    if "sop" in row:
        cells |= {name: row["sop"][name.lower()] for name in ("PG", "TSR", "Score")}
    return cells | ({"seconds": round(row["seconds"])} if "seconds" in row else {})


def _print(rows: Sequence[Mapping[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    if rows:
        table = Table(*rows[0], collapse_padding=len(rows[0]) > 6)
        for row in rows:
            table.add_row(*(f"{value:.3f}" if isinstance(value, float) else str(value) for value in row.values()))
        Console(markup=False).print(table)
