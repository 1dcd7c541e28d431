"""What the training loop needs from a stage, and what a stage gets."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tapwise.core import Episode
from tapwise.core.seeds import Split
from tapwise.core.settings import record_settings
from tapwise.core.types import Prompt, Sample, Turn
from tapwise.dialects import Dialect
from tapwise.engines.base import Engine
from tapwise.policies.base import Policy
from tapwise.policies.local import fitted_prompt
from tapwise.rollout.pool import Pool
from tapwise.training.dataset import Example, episodes_of
from tapwise.training.recipe import Recipe
from tapwise.training.settings import StageSettings

if TYPE_CHECKING:
    from tapwise.learner.learner import Objective
    from tapwise.learner.team import Team
    from tapwise.models.vlm import Vlm


@dataclass
class Context:
    recipe: Recipe
    vlm: "Vlm"
    dialect: Dialect
    pool: Pool
    examples: list[Example]
    recorded: dict[Split, list[Episode]]  # the test and validation episodes that SOP scores
    out: Path
    team: "Team"  # replaced when a learner process is lost
    engine: Engine
    stack: ExitStack  # closes when this attempt at the run ends

    def publish(self) -> None:
        """Sample from the learner's present weights, in the episodes that are under way too."""
        self.team.pull()
        if self.recipe.rollout.takes_turns:
            self.team.rest()
        self.pool.runner.run(self.engine.load())

    def policy(self, temperature: float = 0) -> Policy:
        self.publish()
        return self.engine.policy(temperature)

    def rest_servers(self) -> None:
        """Where they share the learner's GPUs, they leave them."""
        self.pool.runner.run(self.engine.sleep())

    def learner(self) -> "Team":
        """With the servers out of its way."""
        self.rest_servers()
        return self.team

    def examples_for(self, stage: str, max_episodes: int | None = None) -> list[Example]:
        """A step that is marked as harmful is not imitated, and stays in the history of later ones."""
        examples = [example for example in self.examples if stage in (example.stages or [stage])]
        first = {episode.source for episode in episodes_of(examples)[:max_episodes]}
        imitable = [e for e in examples if stage == "semi-online" or e.step.labels.annotation != "HARMFUL"]
        return [example for example in imitable if example.episode.source in first]

    def prompt(self, example: Example) -> Prompt:
        """The very prompt that the model would get for this step as a policy."""
        return fitted_prompt(self.vlm, self.dialect, Turn(example.step.observation, example.history, 0))

    def save_model(self, folder: Path) -> None:
        self.vlm.save(folder)
        self.record_model(folder)

    def record_model(self, folder: Path) -> None:
        """The settings that evaluating it needs, for tapwise and for other programs."""
        self.vlm.save_habits(folder, self.dialect.settings.thinking)
        limits = self.recipe.model.model_dump(include={"max_prompt_tokens", "max_reply_tokens"})
        record_settings(folder, dialect=self.dialect.settings.model_dump(), model=limits)


@dataclass(frozen=True)
class Batch:
    minibatches: list[list[Sample]]  # an optimiser step for each; none is empty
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
