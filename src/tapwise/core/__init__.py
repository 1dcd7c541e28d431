"""Actions, observations, episodes, samples and errors."""

from tapwise.core.actions import Action
from tapwise.core.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DeviceLostError,
    EnvError,
    InputError,
    ReplyError,
    ServerError,
    TapwiseError,
    TrainingStoppedError,
)
from tapwise.core.screenshot import Screenshot
from tapwise.core.types import Episode, Observation, Reply, Step, StopReason, Task

__all__ = [
    "Action",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DeviceLostError",
    "EnvError",
    "Episode",
    "InputError",
    "Observation",
    "Reply",
    "ReplyError",
    "Screenshot",
    "ServerError",
    "Step",
    "StopReason",
    "TapwiseError",
    "Task",
    "TrainingStoppedError",
]
