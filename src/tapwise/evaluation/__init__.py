"""Live evaluation and recording."""

from tapwise.evaluation.live import evaluate

__all__ = ["evaluate"]
