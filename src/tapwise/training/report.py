"""The pictures that end a run."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from tapwise.core import Episode
from tapwise.core.files import atomic
from tapwise.data import read_episodes
from tapwise.sim.draw import text_font
from tapwise.training.metrics import read_metrics
from tapwise.training.run_folder import EVALUATION

CURVE, GIF = "learning_curve.png", "before_after.gif"
_HEIGHT, _MARGIN, _TOP, _BOTTOM = 512, 24, 76, 64
_BLUE, _GREEN, _RED = "#3f5fd0", "#2e8b4f", "#d03f3f"


def draw_report(out: Path, results: list[dict[str, Any]]) -> None:
    with atomic(out / CURVE) as partial:
        _curve(results, read_metrics(out)).savefig(partial, format="png", dpi=110)
    if not results[-1]["episodes"]:
        return
    episodes, count = read_episodes(out / EVALUATION), results[-1]["episodes"] + results[-1]["env_errors"]
    pairs = [
        (a, b) for a, b in zip(episodes[-2 * count : -count], episodes[-count:], strict=True) if a.steps and b.steps
    ]
    if pairs:
        pair = max(
            pairs, key=lambda pair: (pair[1].success - pair[0].success, len(pair[0].steps) > 2, len(pair[1].steps))
        )
        names = [f"before {results[-1]['name']}", f"after {results[-1]['name']}"]
        frames = [_frame(pair, names, i) for i in range(max(len(episode.steps) for episode in pair) + 1)]
        durations = [900] * (len(frames) - 1) + [2500]
        with atomic(out / GIF) as partial:
            frames[0].save(partial, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)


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


def _frame(pair: tuple[Episode, Episode], names: list[str], index: int) -> Image.Image:
    first = pair[1].steps[0].observation.screenshot.size
    width = round(_HEIGHT * first[0] / first[1])
    frame = Image.new("RGB", (2 * width + 3 * _MARGIN, _TOP + _HEIGHT + _BOTTOM), "white")
    pen = ImageDraw.Draw(frame)

    def write(text: str, x: float, y: int, size: int, room: int, color: str = "black") -> None:
        text, font = " ".join(text[:200].split()), text_font(size)
        while font.getlength(text) > room:
            text = text[:-2] + "…"
        pen.text((x, y), text, color, font, anchor="mm")

    write(pair[1].goal, frame.width / 2, 24, 18, frame.width - _MARGIN)
    for side, (episode, name) in enumerate(zip(pair, names, strict=True)):
        left, step = _MARGIN + side * (width + _MARGIN), episode.steps[min(index, len(episode.steps) - 1)]
        screenshot, action, middle = step.observation.screenshot, step.reply.action, left + width / 2
        frame.paste(screenshot.image().resize((width, _HEIGHT), Image.Resampling.LANCZOS), (left, _TOP))
        pen.rounded_rectangle((left - 4, _TOP - 4, left + width + 3, _TOP + _HEIGHT + 3), 8, outline="#222222", width=4)
        write(name, middle, _TOP - 20, 16, width, "#555555")
        if index >= len(episode.steps):
            verdict, color = ("success", _GREEN) if episode.success else ("failure", _RED)
            write(verdict, middle, _TOP + _HEIGHT + 32, 22, width, color)
            continue
        scale = _HEIGHT / screenshot.size[1]
        points = [(left + x * scale, _TOP + y * scale) for x, y in (action.points if action else [])]
        if points:
            pen.line(points, _RED, 5)
            pen.circle(points[-1], 14, outline=_RED, width=5)
        label = (
            " ".join(filter(None, [action.name, action.text, action.button, action.status]))
            if action
            else "invalid reply"
        )
        write(step.reply.thought, middle, _TOP + _HEIGHT + 22, 15, width, "#555555")
        write(label, middle, _TOP + _HEIGHT + 44, 16, width)
    return frame
