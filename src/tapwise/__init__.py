"""Train and evaluate agents that operate a phone."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapwise.policies.agent import Agent

__all__ = ["Agent"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """`Agent` is imported on first use, so that commands start quickly."""
    if name != "Agent":
        raise AttributeError(f"module 'tapwise' has no attribute {name!r}")
    from tapwise.policies.agent import Agent

    return Agent
