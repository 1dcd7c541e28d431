"""From a turn to the prompts that a policy may use for it."""

from collections.abc import Iterator
from dataclasses import replace

from tapwise.core.types import Prompt, Turn
from tapwise.dialects import Dialect


def prompts(dialect: Dialect, turn: Turn) -> Iterator[Prompt]:
    """The whole prompt, then ever shorter ones, each without one more of the oldest steps. No image is ever cut."""
    observation, previous = turn.observation, None
    if turn.hint:
        try:
            action = dialect.write(turn.hint, "", observation.screenshot.size)
        except ValueError:  # a teacher can explain an action that its own grammar lacks
            action = str(turn.hint.to_json())
        observation = replace(observation, instruction=f"Explain why this is the right action, and take it: {action}")
    for start in range(len(turn.history) + 1):
        if (prompt := dialect.prompt(observation, turn.history[start:])) != previous:
            yield (previous := prompt)
