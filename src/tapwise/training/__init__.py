"""Recipes, stages and the run folder."""

from tapwise.training.run import train

__all__ = ["train"]
