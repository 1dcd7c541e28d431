"""What the training loop needs from a stage, and what a stage gets."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tapwise.core.settings import record_settings
from tapwise.core.types import Sample
from tapwise.dialects import Dialect
from tapwise.rollout.pool import Pool
from tapwise.training.dataset import Example
from tapwise.training.recipe import Recipe, StageSettings

if TYPE_CHECKING:
    from tapwise.learner.learner import Objective
    from tapwise.models.vlm import Vlm


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    vlm: "Vlm"
    dialect: Dialect
    pool: Pool
    examples: list[Example]
    out: Path

    def save_model(self, folder: Path) -> None:
        """With the settings that evaluating it needs."""
        self.vlm.save(folder)
        limits = self.recipe.model.model_dump(include={"max_prompt_tokens", "max_reply_tokens"})
        record_settings(folder, dialect=self.dialect.settings.model_dump(), model=limits)


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    lr: float
    metrics: dict[str, float] = field(default_factory=dict)


class Stage(Protocol):
    """All of a stage's randomness is keyed by the seed and the update's number, so it has no generator to save."""

    @property
    def settings(self) -> StageSettings: ...

    @property
    def objective(self) -> "Objective": ...

    @property
    def total(self) -> int:
        """How many updates it will make, as far as is known."""

    def finished(self, update: int) -> bool: ...

    def batch(self, update: int) -> Batch: ...

    def save(self, folder: Path) -> dict[str, Any]:
        """Its state as JSON. Screenshots go in the folder."""

    def restore(self, state: dict[str, Any], folder: Path) -> None: ...
