"""Checks what this machine can run."""

from tapwise.training.doctor.diagnosis import diagnose

__all__ = ["diagnose"]
