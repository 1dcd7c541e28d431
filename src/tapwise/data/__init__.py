"""Episode files and match rules."""

from tapwise.data.reading import read_episodes

__all__ = ["read_episodes"]
