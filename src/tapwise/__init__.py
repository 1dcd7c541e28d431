"""Train and evaluate agents that operate a phone."""

__version__ = "0.1.0"
