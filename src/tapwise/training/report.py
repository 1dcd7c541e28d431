"""The pictures that end a run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tapwise.core.files import atomic
from tapwise.data import read_episodes
from tapwise.training.metrics import read_metrics
from tapwise.training.run_folder import EVALUATION
from tapwise.viewer.film import gif

CURVE, GIF = "learning_curve.png", "before_after.gif"
_BLUE = "#3f5fd0"
_PLAYED = ("episodes", "env_errors", "server_errors", "no_verdict", "starts_solved")


def draw_report(out: Path, results: list[dict[str, Any]]) -> None:
    with atomic(out / CURVE) as partial:
        _curve(results, read_metrics(out)).savefig(partial, format="png", dpi=110)
    if not results[-1]["episodes"]:
        return
    episodes = read_episodes(out / EVALUATION)
    count = sum(results[-1].get(key, 0) for key in _PLAYED)
    pairs = [
        (a, b) for a, b in zip(episodes[-2 * count : -count], episodes[-count:], strict=True) if a.steps and b.steps
    ]
    if pairs:
        pair = max(
            pairs, key=lambda pair: (pair[1].success - pair[0].success, len(pair[0].steps) > 2, len(pair[1].steps))
        )
        names = [f"before {results[-1]['name']}", f"after {results[-1]['name']}"]
        with atomic(out / GIF) as partial:
            partial.write_bytes(gif(pair, names))


def _curve(results: list[dict[str, Any]], rows: list[dict[str, Any]]) -> Figure:
    """A panel for each kind of test score, then the curve of the last RL stage, or else of the last stage."""
    panels = {
        "Success on unseen instances": [(r["success"], r["interval"]) for r in results if r["episodes"]],
        "SOP score on unseen episodes": [
            (r["sop"]["score"], r["sop"]["intervals"]["score"]) for r in results if "sop" in r
        ],
    }
    panels, names = {title: scores for title, scores in panels.items() if scores}, [r["name"] for r in results]
    figure = Figure(figsize=(6 + 4 * len(panels), 3.8), layout="constrained")
    *others, curve = figure.subplots(1, len(panels) + 1, width_ratios=[2] * len(panels) + [3], squeeze=False)[0]
    for bars, (title, scores) in zip(others, panels.items(), strict=True):
        errors = [[abs(interval[side] - score) for score, interval in scores] for side in (0, 1)]
        drawn = bars.bar(names, [score for score, _ in scores], yerr=errors, color=_BLUE, capsize=4)
        bars.bar_label(drawn, fmt="%.2f", padding=2)
        bars.set(title=f"{title} (95% interval)", ylim=(0, 1.08))
    rl = [row["stage"] for row in rows if "success" in row]
    name, first = (rl[-1], ("success", "training rollouts")) if rl else (names[-1], ("loss", "loss"))
    for key, label, style, color in [(*first, "-", "#a9b6e8"), ("validation", "validation", "o-", _BLUE)]:
        if points := [(row["update"], row[key]) for row in rows if row["stage"] == name and row.get(key) is not None]:
            curve.plot(*zip(*points, strict=True), style, color=color, label=label)
    curve.set(title=f"Stage {name}", xlabel="update", ylim=(0, 1.08 if rl else None))
    curve.legend(frameon=False)
    for axes in (*others, curve):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
