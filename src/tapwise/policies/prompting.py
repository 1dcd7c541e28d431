"""What local and served models share: the prompts for a turn, and replies that ran out of tokens."""

from collections.abc import Iterator
from dataclasses import replace

from tapwise.core import Reply
from tapwise.core.types import Prompt, Turn
from tapwise.dialects import Dialect


def prompts(dialect: Dialect, turn: Turn) -> Iterator[Prompt]:
    """The whole prompt, then ever shorter ones, with less of the past. No image is ever cut."""
    observation, previous = turn.observation, None
    if turn.hint:
        try:
            action = dialect.write(turn.hint, "", observation.screenshot.size)
        except ValueError:  # a teacher can explain an action that its own grammar lacks
            action = str(turn.hint.to_json())
        observation = replace(observation, instruction=f"Explain why this is the right action, and take it: {action}")
    for prompt in dialect.prompts(observation, turn.history):
        if prompt != previous:
            yield (previous := prompt)


def cut_short(reply: Reply, limit: int) -> Reply:
    """A reply that reached the token limit names that as the cause, if it is invalid."""
    return reply if reply.action else replace(reply, error=f"cut off at max_reply_tokens = {limit}: {reply.error}")
