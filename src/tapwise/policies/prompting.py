"""What local and served models share: the prompts for a turn, and replies that ran out of tokens."""

from collections.abc import Iterator
from dataclasses import replace

from tapwise.core import Reply
from tapwise.core.thinking import CLOSE, OPEN, without_block
from tapwise.core.types import Prompt, Turn
from tapwise.dialects import Dialect
from tapwise.dialects.base import switched


def prompts(dialect: Dialect, turn: Turn) -> Iterator[Prompt]:
    """The whole prompt, then ever shorter ones, with less of the past. No image is ever cut."""
    observation, previous = turn.observation, None
    if turn.hint:
        try:
            action = dialect.write(turn.hint, "", observation.screenshot.size)
            action = action if dialect.settings.thinking is None else without_block(action)
        except ValueError:  # a teacher can explain an action that its own grammar lacks
            action = str(turn.hint.to_json())
        observation = replace(observation, instruction=f"Explain why this is the right action, and take it: {action}")
    for prompt in dialect.prompts(observation, turn.history):
        if prompt != previous:
            yield switched(previous := prompt, dialect.settings.thinking)


def cut_short(dialect: Dialect, reply: Reply, limit: int) -> Reply:
    """A reply that reached the token limit. An action in a thought that had not ended was only being weighed."""
    if CLOSE not in reply.text and (dialect.settings.thinking or reply.text.startswith(OPEN)):
        reply = Reply(None, text=reply.text, error="the model was still thinking")
    error = None if reply.action else f"cut off at max_reply_tokens = {limit}: {reply.error}"
    return replace(reply, error=error, cut=True)
