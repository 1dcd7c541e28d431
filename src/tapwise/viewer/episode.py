"""One stored episode, read as far as it can be, and what the page shows of it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tapwise.core import Episode, Reply, Step
from tapwise.core.types import Comparison, Verdict
from tapwise.data.checks import Checker, Line
from tapwise.data.grids import Coordinates
from tapwise.data.reading import to_step
from tapwise.data.swipes import Swipes
from tapwise.viewer.index import Entry, reward_of, threshold_of
from tapwise.viewer.mismatch import element, why
from tapwise.viewer.pictures import Picture
from tapwise.viewer.run import Run
from tapwise.viewer.values import number, table, tables, text

MAX_STEPS = 1000
_PHONE = 1080, 2400  # stands in when no screenshot gives a size
_TEXTS = ("screenshot", "error", "thought", "motivation", "reply", "app", "step_instruction")


class Stored:
    """`episode` has the model's replies. In a replayed one, each step's `comparison` has the expert's."""

    def __init__(self, run: Run, file: Path, entry: Entry, swipes: Swipes, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self.run, self.entry, self.row = run, entry, run.row(file, entry)
        self.rows, self.goal = tables(self.row["steps"])[:MAX_STEPS], text(self.row.get("goal"))
        self.pictures: list[Picture] = []
        for index, row in enumerate(self.rows):
            guess = self.pictures[-1].size if index else _PHONE
            self.pictures.append(Picture.find(run, file, index, text(row.get("screenshot")), guess))
        steps = tuple(self._step(row, picture, swipes) for row, picture in zip(self.rows, self.pictures, strict=True))
        self.episode = Episode(self.goal, steps, reward_of(self.row), threshold=threshold_of(self.row))

    def _step(self, row: dict[str, Any], picture: Picture, swipes: Swipes) -> Step:
        step = self._plain(row, picture, swipes)
        if prediction := table(row, "prediction"):
            verdict = Verdict(prediction.get("type_match") is True, prediction.get("exact_match") is True)
            reply = self._plain(prediction, picture, "finger").reply
            step = replace(step, reply=reply, comparison=Comparison(step, verdict))
        if patch := table(row, "patch"):
            step = replace(step, patch=self._plain(patch, picture, "finger").reply)
        return step

    def _plain(self, row: dict[str, Any], picture: Picture, swipes: Swipes) -> Step:
        tree = row["ui_tree"] if isinstance(row.get("ui_tree"), str) else None
        row, line = row | {key: text(row.get(key)) or None for key in _TEXTS}, Line(0, self.row)
        checked = Checker(None, swipes, self._coordinates).step(line, 0, row | {"ui_tree": None}, picture.size)
        assert checked
        step = to_step(checked._replace(row=row | {"ui_tree": tree}), self.goal, picture)
        if step.reply.action or step.reply.error:
            return step
        error = next((problem.message for problem in line.problems if problem.kind == "action"), "no action is stored")
        return replace(step, reply=replace(step.reply, error=error))

    def to_json(self) -> dict[str, Any]:
        row, advantages = self.row, self.row.get("step_advantages")
        steps = [self._shown(step, self.pictures[index]) for index, step in enumerate(self.episode.steps)]
        for step, advantage in zip(steps, advantages if isinstance(advantages, list) else (), strict=False):
            step["advantage"] = number(advantage)
        return self.entry.to_json() | {
            "goal": self.goal,
            "reward": self.episode.reward,
            "shaped_reward": number(row.get("shaped_reward")),
            "advantage": number(row.get("advantage")),
            "error": text(row.get("error")),
            "details": table(row, "details"),
            "recorded_steps": number(row.get("num_steps")),
            "timeline": steps,
        }

    def _shown(self, step: Step, picture: Picture) -> dict[str, Any]:
        shown = _reply(step.reply) | {
            "image": f"{self.entry.id}/{picture.step}" if picture.path else None,
            "problem": picture.problem and f"{text(self.rows[picture.step].get('screenshot'), 200)} {picture.problem}",
            "size": picture.size,
            "boxes": step.boxes[:50],
            "app": step.observation.app,
            "instruction": step.labels.instruction,
            "tree": text(step.observation.tree),
            "patch": step.patch and _reply(step.patch),
        }
        if comparison := step.comparison:
            shown |= {"expert": _reply(comparison.recorded.reply), "match": comparison.verdict.exact_match}
            if not comparison.verdict.exact_match:
                box = element(comparison.recorded)
                shown |= {"why": why(step.reply, comparison.recorded), "boxes": [box] if box else shown["boxes"]}
        return shown


def _reply(reply: Reply) -> dict[str, Any]:
    action = reply.action and reply.action.to_json()
    return {"action": action, "thought": reply.thought, "reply": reply.text, "error": reply.error}
