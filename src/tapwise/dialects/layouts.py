"""The two ways in which families show the past: as a conversation, or as a list in one message."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tapwise.core import Action, Observation, Screenshot, Step
from tapwise.core.types import Message, Prompt
from tapwise.dialects.base import STEP_HINT
from tapwise.dialects.family import Family
from tapwise.dialects.geometry import Size
from tapwise.dialects.syntax import write_json
from tapwise.dialects.trees import list_nodes

EVERY_STEP = 1000  # a `history` longer than any episode
Parts = tuple[str | Screenshot, ...]
_NO_ACTION = "(no valid action)"


class _Layout(Family):
    @abstractmethod
    def _messages(self, observation: Observation, past: Sequence[Step], notes: list[str]) -> list[Message]:
        """All but the system message. `notes` are lines for the current turn."""

    def prompt(self, observation: Observation, history: Sequence[Step]) -> Prompt:
        size, notes = observation.screenshot.size, []
        if self.settings.tree and observation.tree:
            notes.append(self._tree(observation.tree, size))
        if observation.instruction:
            notes.append(STEP_HINT + observation.instruction)
        last = history[-1].reply.action if history else None
        if self.finishes_to_answer and last and last.name == "answer":
            ending = self._call(self._fields(Action("terminate"), size))
            notes.append(f"Your answer has been recorded. If nothing is left to do, end with {ending}")
        messages = self._messages(observation, self.recent(history), [note for note in notes if note])
        system = self._system(size) if self.settings.system_prompt is None else self.settings.system_prompt
        return (Message("system", (system,)), *messages) if system else tuple(messages)

    def _tree(self, xml: str, size: Size) -> str:
        return "\n".join(list_nodes(xml, lambda point: ",".join(map(str, self._point(point, size)))))

    def _said(self, step: Step) -> str:
        """A past reply in this dialect: its own text if it has one."""
        reply, size = step.reply, step.observation.screenshot.size
        if reply.action is None:
            return reply.text or _NO_ACTION
        own = self.parse(reply.text, size)
        if (own.action, own.thought) == (reply.action, reply.thought):
            # A server cuts the stop string off, and a model should not learn from its history to leave it out.
            cut = [tag for tag in self.stop if tag.replace("/", "") in reply.text and tag not in reply.text]
            return reply.text + "".join(cut)
        try:
            return self.write(reply.action, reply.thought, size)
        except ValueError:
            return self._did(step)

    def _did(self, step: Step) -> str:
        """A past action alone. One that the family cannot express is described, in brackets."""
        if (action := step.reply.action) is None:
            return _NO_ACTION
        size = step.observation.screenshot.size
        try:
            return self._call(self._fields(action, size))
        except ValueError:
            return f"({action.name} {write_json({k: v for k, v in vars(action).items() if k != 'name' and v})})"


class Conversation(_Layout):
    """A user turn for each screen and an assistant turn for each reply. Old turns lose their screenshots."""

    @abstractmethod
    def _turn(self, observation: Observation, goal: str | None, image: Parts, notes: list[str]) -> Parts:
        """Only the first turn is given the goal."""

    def _messages(self, observation: Observation, past: Sequence[Step], notes: list[str]) -> list[Message]:
        messages = []
        for index, seen in enumerate([*(step.observation for step in past), observation]):
            age = len(past) - index
            image = (self.resized(seen.screenshot),) if age < self.settings.images else ()
            goal = None if index else observation.goal
            messages.append(Message("user", self._turn(seen, goal, image, [] if age else notes)))
            if age:
                messages.append(Message("assistant", (self._said(past[index]),)))
        return messages


class Summary(_Layout):
    """One user message: the goal, a numbered list of past steps, and the screenshots with the current one last."""

    goal_format: ClassVar[str] = "Task: {}"
    image_first: ClassVar[bool] = False

    def _entry(self, step: Step) -> str:
        return self._did(step)

    def _messages(self, observation: Observation, past: Sequence[Step], notes: list[str]) -> list[Message]:
        steps = [f"Step {number}: {self._entry(step)}" for number, step in enumerate(past, 1)]
        text = "\n".join([self.goal_format.format(observation.goal), *(["History:", *steps] if past else []), *notes])
        seen = [*(step.observation for step in past), observation][-self.settings.images :]
        images = [self.resized(one.screenshot) for one in seen]
        return [Message("user", (*images, text) if self.image_first else (text, *images))]
