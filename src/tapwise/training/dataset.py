"""The recorded steps that the supervised stages learn from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tapwise.core import DataError, Episode, Step
from tapwise.core.seeds import SEEDS
from tapwise.core.types import Prompt
from tapwise.data import read_episodes
from tapwise.dialects import Dialect
from tapwise.training.recipe import DataFile

_SLACK = 0.02  # of the screen, by which a recorded point may overshoot its edge


@dataclass(frozen=True)
class Example:
    episode: Episode
    index: int
    weight: float

    @property
    def step(self) -> Step:
        return self.episode.steps[self.index]

    @property
    def history(self) -> tuple[Step, ...]:
        return self.episode.steps[: self.index]

    @property
    def name(self) -> str:
        return f"{self.episode.source}: step {self.index + 1}"

    def prompt(self, dialect: Dialect) -> Prompt:
        return dialect.prompt(self.step.observation, self.history)

    def label(self, dialect: Dialect) -> str:
        """The action alone, as reply text."""
        assert self.step.reply.action
        return dialect.write(self.step.reply.action, "", self.step.observation.screenshot.size)


def read_examples(file: DataFile) -> list[Example]:
    """The valid steps of the file's successful episodes."""
    root = Path(file.image_root).expanduser() if file.image_root else None
    examples = [
        Example(episode, index, file.weight)
        for episode in read_episodes(Path(file.path).expanduser(), root)
        if episode.success or (file.include_failed and episode.reward is not None)
        for index, step in enumerate(episode.steps)
        if step.reply.action
    ]
    if not examples:
        raise DataError(f"{file.path} holds no successful episode with a valid step")
    for example in examples:
        _check_points(example)
    return examples


def _check_points(example: Example) -> None:
    """Coordinates on another scale than the image's would teach every tap in the wrong place."""
    action, (width, height) = example.step.reply.action, example.step.observation.screenshot.size
    for x, y in action.points if action else ():
        inside = -_SLACK <= x / width <= 1 + _SLACK and -_SLACK <= y / height <= 1 + _SLACK
        if not inside or (0 < x < 1 and 0 < y < 1):
            raise DataError(f"{example.name}: ({x}, {y}) is not in the pixels of its {width}x{height} screenshot")


def episodes_of(examples: Sequence[Example]) -> list[Episode]:
    return list({example.episode.source: example.episode for example in examples}.values())


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes when the goals, actions, reasons or trees do."""
    digest = hashlib.sha256()
    for example in examples:
        observation, reply = example.step.observation, example.step.reply
        digest.update(ascii((observation.goal, observation.tree, reply.action, reply.thought)).encode())
    return digest.hexdigest()[:16]


def refuse_overlap(episodes: Sequence[Episode], held_out: Sequence[Episode], starts: Sequence[Episode]) -> None:
    """An episode overlaps if its seed is not a training seed, if its goal is a held-out file's, or if it has no seed
    and begins with the goal and the screenshot of one of `starts`, this run's own evaluation instances.
    """
    goals = {_plain(episode.goal): episode.source for episode in held_out}
    screens: dict[str, list[Step]] = {}
    for start in starts:
        screens.setdefault(_plain(start.goal), []).extend(start.steps[:1])
    problems = []
    for episode in episodes:
        goal, first = _plain(episode.goal), episode.steps[0].observation.screenshot
        if episode.task and episode.env and episode.task.seed not in SEEDS["train"]:
            problems.append(
                f"{episode.source}: {episode.task.template} with seed {episode.task.seed} is an evaluation instance"
            )
        elif goal in goals:
            problems.append(f"{episode.source}: has the goal of {goals[goal]}")
        elif not (episode.task and episode.env) and any(
            step.observation.screenshot == first for step in screens.get(goal, ())
        ):
            problems.append(f"{episode.source}: starts as one of this run's evaluation instances does")
    if problems:
        heading = f"{len(problems)} episodes overlap the evaluation data; `tapwise data record` makes ones that do not"
        raise DataError("\n".join([heading, *problems[:20]]))


def _plain(goal: str) -> str:
    return " ".join(goal.casefold().split())
