"""A recipe's `[judge]` table."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tapwise.core.settings import Settings
from tapwise.policies.settings import PolicyOptions


class JudgeModel(PolicyOptions):
    policy: str = Field(min_length=1)
    """A base URL, a model folder or a hub id."""
    dialect: dict[str, Any] = Field(default_factory=dict)
    """`max_pixels`, `tree`, `history` and `system_prompt`, or the folder of a trained judge that is served."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Unset: a trained judge's own; else 16,384, or no limit for a server."""
    max_reply_tokens: int | None = Field(default=None, ge=1)
    """Unset: a local trained judge's own; else 4,096."""
    probe: bool = True
    """Check before any work that the server is up and has the model."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """For a local model, as in `[model]`."""
    tile_pixels: int | None = Field(default=None, ge=16)
    """For a local SmolVLM, as in `[model]`."""


class JudgeSettings(Settings):
    models: list[JudgeModel] = Field(default_factory=list)
    """The judges that vote. A bare string is a `policy`."""
    min_votes: int = Field(default=1, ge=1)
    """A verdict needs more than half of the judges to agree, and at least this many to have voted."""
    reward: bool = False
    """In RL, the judge scores every training rollout, also where there is a checker."""

    @field_validator("models", mode="before")
    @classmethod
    def _tables(cls, value: Any) -> Any:
        entries = value if isinstance(value, list) else [value]
        return [{"policy": entry} if isinstance(entry, str) else entry for entry in entries]

    @model_validator(mode="after")
    def _enough_models(self) -> Self:
        if self.reward and not self.models:
            raise ValueError("reward = true needs a judge; set judge.models")
        if self.min_votes > max(1, len(self.models)):
            raise ValueError(f"min_votes is {self.min_votes}, but judge.models names {len(self.models)}")
        return self
