"""Where the learner runs. Imports no torch."""

from pydantic import Field

from tapwise.core.settings import Settings


class LearnerSettings(Settings):
    processes: int = Field(default=1, ge=1)  # more than one: FSDP2 on Ray. Under torchrun, its world size counts
