"""What training needs from the learner, however many processes it has, and the learner of one process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tapwise.cluster.settings import ClusterSettings
from tapwise.core.types import Prompt, Sample
from tapwise.learner.learner import Learner, Objective
from tapwise.learner.memory import rehearse
from tapwise.learner.settings import LearnerSettings
from tapwise.models.vlm import Vlm


class Team(Protocol):
    """It trains the driver's model, or a copy of its own. Any method may raise `LearnerLostError`."""

    def rehearse(self, prompt: Prompt, reference: bool) -> int:
        """Meet the worst case of memory, and return that micro-batch's tokens."""

    def begin(self, objective: Objective, checkpoint: Path | None) -> None:
        """Start a stage from the weights and version of the driver's model, and a checkpoint's optimiser."""

    def update(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        """One optimiser step. It may be called from another thread."""

    def values(self, prompts: Sequence[Prompt]) -> dict[Prompt, float]:
        """The critic's."""

    def pull(self) -> None:
        """Give the driver's model the weights and version, if they have moved since the last `pull` or `begin`."""

    def save(self, folder: Path) -> None:
        """All but the model's weights. The next update is the same whether or not the run resumes from it."""

    def rest(self) -> None:
        """Leave the GPUs to the servers, until they are next needed."""

    def close(self) -> None: ...


class Solo:
    def __init__(self, vlm: Vlm) -> None:
        self._vlm = vlm

    def rehearse(self, prompt: Prompt, reference: bool) -> int:
        return rehearse(self._vlm, prompt, reference)

    def begin(self, objective: Objective, checkpoint: Path | None) -> None:
        self._learner, self._critic = Learner(self._vlm, objective), objective.critic
        if checkpoint:
            self._learner.restore(checkpoint)

    def update(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        return self._learner.update(samples, lr)

    def values(self, prompts: Sequence[Prompt]) -> dict[Prompt, float]:
        assert self._critic
        return self._critic.values(prompts)

    def save(self, folder: Path) -> None:
        self._learner.save(folder)

    def pull(self) -> None:
        pass

    rest = close = pull


def make_team(vlm: Vlm, settings: LearnerSettings, cluster: ClusterSettings, seed: int, apart: bool) -> Team:
    """With `apart`, the driver's model is sampled from during an update, so the update must not touch it."""
    return Solo(vlm)
