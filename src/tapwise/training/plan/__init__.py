"""Works out the memory that a recipe takes, from its models' configs."""

from tapwise.training.plan.verdict import plan

__all__ = ["plan"]
