"""Scores a policy, live or on recorded episodes."""

from tapwise.evaluation.live import evaluate
from tapwise.evaluation.recorded import sop

__all__ = ["evaluate", "sop"]
