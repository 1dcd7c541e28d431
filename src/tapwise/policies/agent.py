"""A served model as an object to deploy."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from tapwise.core import Action, ConfigError, Observation, Reply, ReplyError, Screenshot, Step
from tapwise.core.types import Turn
from tapwise.policies.served import ServedPolicy
from tapwise.policies.settings import PolicyOptions


class Agent:
    """Pursues one goal at a time, and keeps the history that its dialect needs.

    `dialect` is a name, a table of dialect settings, or the folder of a model that tapwise trained. `options` are
    the other policy options, such as `timeout`.
    """

    def __init__(self, url: str, dialect: str | dict[str, Any], model_name: str | None = None, **options: Any) -> None:
        table = options | {"dialect": dialect, "model_name": model_name}
        self._policy = ServedPolicy(url, 0, PolicyOptions.parse(table, "Agent"))
        self._steps: list[Step] = []

    @property
    def replies(self) -> list[Reply]:
        """The replies for this goal so far, with their reasoning and raw text."""
        return [step.reply for step in self._steps]

    def reset(self) -> None:
        """Forget the history. A new goal does so too, as does the call after a `terminate`."""
        self._steps = []

    def act(
        self, goal: str, screenshot: Image.Image | bytes | Path | str, tree: str | None = None, app: str | None = None
    ) -> Action:
        """The next action, in the screenshot's own pixels.

        Raises ReplyError if the model gives none and ServerError if the server fails; the history is then unchanged.
        """
        if not goal.strip():
            raise ConfigError("the goal is blank")
        if (last := self._steps[-1] if self._steps else None) and (
            last.observation.goal != goal or (last.reply.action and last.reply.action.name == "terminate")
        ):
            self.reset()
        elif last and last.reply.final:
            self._steps.append(Step(last.observation, Reply(done := Action("terminate"))))
            return done
        # Callers often write every screenshot to one path, so the file is read now.
        pixels = Screenshot(Path(screenshot) if isinstance(screenshot, str) else screenshot).image()
        turn = Turn(Observation(goal, Screenshot(pixels), tree, app), tuple(self._steps), 0)
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
            (reply,) = thread.submit(asyncio.run, self._policy.act([turn])).result()
        if reply is None:
            raise ReplyError("the prompt is too long for the model, even with no history")
        if reply.action is None:
            raise ReplyError(f"{reply.error}; the model wrote {reply.text!r}")
        self._steps.append(Step(turn.observation, reply))
        return reply.action
