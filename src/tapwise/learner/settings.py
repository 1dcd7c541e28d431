"""Where the learner runs. Imports no torch."""

import os

from pydantic import Field

from tapwise.core.settings import Settings


class LearnerSettings(Settings):
    processes: int = Field(default=1, ge=1)  # more than one: FSDP2 on Ray. Under torchrun, its world size counts


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def world_size(settings: LearnerSettings) -> int:
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else settings.processes


def is_follower() -> bool:
    """Whether torchrun started this process as a rank other than the driver's."""
    return under_torchrun() and int(os.environ["RANK"]) > 0
