"""AndroidLab's four measures, beside the published ones."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

_LAB = "github.com/THUDM/Android-Lab, leaderboard at 373fc1d"
_MOBILERL = "github.com/THUDM/MobileRL, README at 82f3b7e"
_PUBLISHED = (
    {"agent": "GPT-4o, XML", "success": 0.2536, "sub_sr": 0.3056, "rrr": 1.0745, "ror": 0.8656, "source": _LAB},
    {"agent": "GPT-4o, SoM", "success": 0.3116, "sub_sr": 0.3502, "rrr": 0.8732, "ror": 0.8536, "source": _LAB},
    {"agent": "Qwen2.5-VL-7B-Instruct", "success": 0.101, "source": _MOBILERL},
    {"agent": "GLM-4.1V-9B-Thinking", "success": 0.246, "source": _MOBILERL},
    {"agent": "MobileRL with Qwen2.5-VL-7B", "success": 0.425, "source": _MOBILERL},
    {"agent": "MobileRL with GLM-4.1V-9B-Base", "success": 0.536, "source": _MOBILERL},
)


def difficulty(human_steps: int) -> str:
    """AndroidLab grades no task. These bands of its human step counts each hold about a third of them."""
    return "easy" if human_steps <= 4 else "medium" if human_steps <= 6 else "hard"


def measures(episodes: Sequence[Mapping[str, Any]], tasks: int) -> dict[str, Any]:
    """Over the scored episodes. AndroidLab divides by all its tasks, and so counts a lost one as a failure."""
    completed = [episode for episode in episodes if episode["complete"]]
    sets = {(episode["judges"]["kind"], episode["judges"]["digest"]) for episode in episodes}
    return {
        "name": "AndroidLab",
        "sr": len(completed) / len(episodes),
        "sub_sr": fmean(episode["sub_sr"] for episode in episodes),
        "rrr": fmean(episode["rrr"] or 0 for episode in completed) if completed else 0.0,
        "ror": fmean(episode["ror"] for episode in episodes),
        "denominators": dict.fromkeys(("sr", "sub_sr", "ror"), len(episodes)) | {"rrr": len(completed)},
        "standard_suite": len(episodes) == tasks and all(episode["fresh_device"] for episode in episodes),
        "tasks": tasks,
        "tasks_scored": len({episode["task_id"] for episode in episodes}),
        "judges": [{"kind": kind, "digest": digest} for kind, digest in sorted(sets)],
        "published": [dict(row) for row in _PUBLISHED],
    }
