"""The two ways in which families show the past: as a conversation, or as a list in one message."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tapwise.core import Action, Observation, Screenshot, Step
from tapwise.core.thinking import split_thought, untagged, with_block
from tapwise.core.types import Message, Prompt
from tapwise.dialects.base import STEP_HINT
from tapwise.dialects.blocks import Blocks
from tapwise.dialects.family import Family
from tapwise.dialects.geometry import Size
from tapwise.dialects.syntax import write_json
from tapwise.dialects.trees import list_nodes

EVERY_STEP = 1000  # a `history` longer than any episode
Parts = tuple[str | Screenshot, ...]
_NO_ACTION = "(no valid action)"


class _Layout(Family):
    def _notes(self, observation: Observation, before: Sequence[Step]) -> list[str]:
        """The lines that go with a screen."""
        size, notes = observation.screenshot.size, []
        if self.settings.tree and observation.tree:
            notes.append(self._tree(observation.tree, size))
        if observation.instruction:
            notes.append(STEP_HINT + observation.instruction)
        last = before[-1].reply.action if before else None
        if self.finishes_to_answer and last and last.name == "answer":
            ending = self._call(self._fields(Action("terminate"), size))
            notes.append(f"Your answer has been recorded. If nothing is left to do, end with {ending}")
        return [note for note in notes if note]

    def _tree(self, xml: str, size: Size) -> str:
        return "\n".join(list_nodes(xml, lambda point: ",".join(map(str, self._point(point, size)))))

    def _said(self, step: Step) -> str:
        """A past reply in this dialect: its own text if it has one."""
        reply, size = step.reply, step.observation.screenshot.size
        text = reply.text
        if self.thinks_in(text):  # with the opening tag, which was the prompt's
            text = with_block(*split_thought(text))
        elif self.settings.thinking and reply.action is None:  # it never got past its thought
            text = with_block(untagged(text), _NO_ACTION)
        if reply.action is None:
            return text or _NO_ACTION
        own = self.read(reply.text, size)
        if (own.action, own.thought) == (reply.action, reply.thought):
            # A server cuts the stop string off, and a model should not learn from its history to leave it out.
            answer = split_thought(text)[1]
            return text + "".join(tag for tag in self.stop if tag.replace("/", "") in answer and tag not in answer)
        try:
            return self.say(reply.action, reply.thought, size)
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


class Conversation(_Layout, Blocks):
    """A user turn for each screen and an assistant turn for each reply. Old turns lose their screenshots."""

    @abstractmethod
    def _turn(self, observation: Observation, goal: str | None, image: Parts, notes: list[str]) -> Parts:
        """Only the first turn is given the goal."""

    def prompt(self, observation: Observation, history: Sequence[Step]) -> Prompt:
        if self.settings.history_block:
            return next(self.prompts(observation, history))
        past = self.recent(history)
        notes = {len(past): self._notes(observation, history)}
        return self._turns(observation, past, len(past) + 1 - self.settings.images, notes)

    def _growing(self, observation: Observation, past: Sequence[Step], blind: int) -> Prompt:
        seen = [*(step.observation for step in past), observation]
        notes = {index: self._notes(seen[index], past[:index]) for index in range(blind, len(seen))}
        return self._turns(observation, past, blind, notes)

    def _turns(self, observation: Observation, past: Sequence[Step], blind: int, notes: dict[int, list[str]]) -> Prompt:
        messages = []
        for index, seen in enumerate([*(step.observation for step in past), observation]):
            image = (self.resized(seen.screenshot),) if index >= blind else ()
            goal = None if index else observation.goal
            messages.append(Message("user", self._turn(seen, goal, image, notes.get(index, []))))
            if index < len(past):
                messages.append(Message("assistant", (self._said(past[index]),)))
        return self._framed(self._system(observation.screenshot.size), *messages)


class Summary(_Layout):
    """One user message: the goal, a numbered list of past steps, and the screenshots with the current one last."""

    goal_format: ClassVar[str] = "Task: {}"
    image_first: ClassVar[bool] = False

    def _entry(self, step: Step) -> str:
        return self._did(step)

    def prompt(self, observation: Observation, history: Sequence[Step]) -> Prompt:
        past, notes = self.recent(history), self._notes(observation, history)
        steps = [f"Step {number}: {self._entry(step)}" for number, step in enumerate(past, 1)]
        text = "\n".join([self.goal_format.format(observation.goal), *(["History:", *steps] if past else []), *notes])
        seen = [*(step.observation for step in past), observation][-self.settings.images :]
        images = [self.resized(one.screenshot) for one in seen]
        user = Message("user", (*images, text) if self.image_first else (text, *images))
        return self._framed(self._system(observation.screenshot.size), user)
