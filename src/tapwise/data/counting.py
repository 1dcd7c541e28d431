"""What an episode file holds, in numbers."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from tapwise.core.actions import direction
from tapwise.data.checks import Checker
from tapwise.data.grids import Coordinates
from tapwise.data.images import Images
from tapwise.data.lines import episode_file
from tapwise.data.reading import readable_lines
from tapwise.data.swipes import Swipes


def stats(
    path: Path,
    image_root: Path | None = None,
    check_images: bool = False,
    swipes: Swipes = "auto",
    skipped: list[str] | None = None,
    coordinates: Coordinates = "auto",
) -> dict[str, Any]:
    """Counts for a JSONL file or an output folder. Screen sizes are counted with `check_images` or an `image_root`."""
    path = episode_file(path)
    checker = Checker(Images(path.parent, image_root) if check_images or image_root else None, swipes, coordinates)
    lengths, goals, successful, terminated = [], set(), 0, 0
    tables: dict[str, Counter[str]] = {
        name: Counter() for name in ("actions", "finger_moves", "steps_with", "stop_reasons", "screens")
    }
    for line in readable_lines(path, checker, skipped):
        lengths.append(len(line.steps))
        goals.add(line.row.get("goal"))
        successful += line.success
        terminated += line.terminates
        if stop := line.row.get("stop_reason"):
            tables["stop_reasons"][stop.lower()] += 1
        for _, row, action, image, boxes, *_ in line.steps:
            tables["actions"][action.name if action else "invalid"] += 1
            if action and action.name == "swipe":
                tables["finger_moves"][direction(*action.points)] += 1
            if image:
                tables["screens"]["{}x{}".format(*image.screenshot.size)] += 1
            extras = {
                "boxes": boxes,
                "instruction": row.get("step_instruction"),
                "thought": row.get("thought") or row.get("motivation"),
                "ui_tree": row.get("ui_tree"),
            }
            tables["steps_with"].update(name for name, value in extras.items() if value)
    return {
        "episodes": len(lengths),
        "steps": sum(lengths),
        "successful": successful,
        "terminated": terminated,
        "distinct_goals": len(goals),
        "skipped": len(skipped or ()),
        "steps_per_episode": _spread(lengths),
    } | {name: dict(table.most_common()) for name, table in tables.items()}


def _spread(lengths: list[int]) -> dict[str, float]:
    if not lengths:
        return {}
    mean = round(statistics.fmean(lengths), 2)
    return {"min": min(lengths), "median": statistics.median(lengths), "mean": mean, "max": max(lengths)}
