"""MobileRL's reward model, for tasks that have no checker."""

from tapwise.evaluation.judge.panel import make_judge
from tapwise.evaluation.judge.settings import JudgeSettings

__all__ = ["JudgeSettings", "make_judge"]
