"""The tables of a recipe that belong to training: its data, its scoring and each stage."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tapwise.algorithms.choice import PRESETS, AlgorithmSettings
from tapwise.algorithms.credit import Spa
from tapwise.core.settings import Settings
from tapwise.data.match import Rule
from tapwise.data.swipes import Swipes
from tapwise.rollout.patches import PatchKind


class EpisodeFile(Settings):
    path: str
    image_root: str | None = None
    swipes: Swipes = "finger"
    skip_unreadable: bool = False


class DataFile(EpisodeFile):
    weight: float = Field(default=1.0, gt=0, le=1000)  # how many times an epoch each of its steps is seen
    include_failed: bool = False
    stages: list[Literal["sft", "reason", "semi-online"]] = Field(default_factory=list)  # empty: all


class DataSettings(Settings):
    demonstrations: int = Field(default=0, ge=0)  # episodes to record from the environment's expert
    files: list[DataFile] = Field(default_factory=list)


class EvalSettings(Settings):
    episodes: int = Field(default=300, ge=1, le=10**6)  # of the test split, after each stage
    validation_episodes: int = Field(default=60, ge=1, le=10**6)
    held_out: list[str] = Field(default_factory=list)  # episode files that training data must not overlap
    live: bool = True  # play those instances in the environment
    sop: bool = False  # record the expert on them, and score SOP on the recordings
    test_file: EpisodeFile | None = None  # scored by SOP
    validation_file: EpisodeFile | None = None
    rule: Rule = "strict"

    @field_validator("test_file", "validation_file", mode="before")
    @classmethod
    def _path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class StageSettings(Settings):
    lr: float = Field(default=1e-6, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    grad_clip: float = Field(default=1.0, gt=0)
    validate_every: int = Field(default=50, ge=0)  # 0: never; the stage then ends with its last weights
    checkpoint_every: int = Field(default=50, ge=1)


class SftSettings(StageSettings):
    lr: float = Field(default=1e-5, gt=0)  # falls to a tenth on a cosine
    epochs: int = Field(default=2, ge=1)
    batch_size: int = Field(default=32, ge=1)  # steps
    max_episodes: int | None = Field(default=None, ge=1)  # learn from the first ones only


class ReasonSettings(SftSettings):
    teacher: str = "expert"
    samples: int = Field(default=4, ge=1)  # for each step, from the teacher and in each round
    temperature: float = Field(default=1.0, ge=0)
    rounds: int = Field(default=1, ge=0)
    round_epochs: int = Field(default=1, ge=1)


class PolicySettings(StageSettings, AlgorithmSettings):
    """What the online and the semi-online stage share."""

    validate_every: int = Field(default=10, ge=0)
    checkpoint_every: int = Field(default=10, ge=1)
    updates: int = Field(default=100, ge=1)
    groups: int = Field(default=16, ge=1)  # for each update
    group_size: int = Field(default=16, ge=2)
    temperature: float = Field(default=1.0, gt=0)
    clip: float = Field(default=0.2, gt=0)
    clip_high: float | None = Field(default=None, gt=0)  # None: the same as `clip`
    dual_clip: float | None = Field(default=None, gt=1)
    minibatches: int = Field(default=1, ge=1)  # optimiser steps for each update
    value_lr: float = Field(default=0.01, gt=0)
    value_weight: float = Field(default=0.5, gt=0)
    kl: float = Field(default=0.001, ge=0)
    max_kl: float = Field(default=2.0, gt=0)  # for a token, on average
    skip_flat_groups: bool = False  # saves their compute, and loses only their KL term
    save_episodes_every: int = Field(default=1, ge=0)  # updates; 0: never

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, values: Any) -> Any:
        """The algorithm gives defaults to the keys that are left out."""
        if not isinstance(values, dict):
            return values
        algorithm = values.get("algorithm", cls.model_fields["algorithm"].default)
        algorithm = algorithm.lower() if isinstance(algorithm, str) else algorithm
        return cls._implied(str(algorithm)) | values | {"algorithm": algorithm}

    @classmethod
    def _implied(cls, algorithm: str) -> dict[str, Any]:
        return PRESETS.get(algorithm, {})


class RlSettings(PolicySettings):
    algorithm: Literal["adagrpo", "grpo", "dapo", "ppo", "gigpo"] = "adagrpo"
    tasks: int = Field(default=2000, ge=1, le=10**7)  # instances in the pool
    spa: Spa = "paper"
    spa_alpha: float = Field(default=1.0, gt=0, le=1)
    replay: bool = True
    replay_size: int = Field(default=256, ge=1)
    replay_kappa: float = Field(default=0.25, gt=0, le=1)
    replay_gamma: float = Field(default=1.0, gt=0, le=1)
    prune_negatives: bool = True
    negatives_per_positive: float = Field(default=2.0, ge=0)
    fcf: bool = True
    fcf_history: str | None = None  # an earlier run's RL checkpoint
    max_staleness: int = Field(default=0, ge=0, le=16)  # updates that collecting may run ahead; 0: synchronous

    @classmethod
    def _implied(cls, algorithm: str) -> dict[str, Any]:
        parts = dict.fromkeys(("spa", "replay", "prune_negatives", "fcf"), algorithm == "adagrpo")
        return super()._implied(algorithm) | parts

    @field_validator("spa", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        """It takes true and false, as the other parts do."""
        return ("paper" if value else "off") if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _fresh_values(self) -> Self:
        if self.algorithm == "ppo" and self.replay:
            raise ValueError("replay would train ppo's critic on stale returns; set one of them otherwise")
        return self


class SemiOnlineSettings(PolicySettings):
    algorithm: Literal["ui-s1", "ui-s1-released", "grpo", "dapo", "ppo", "gigpo"] = "ui-s1"
    groups: int = Field(default=32, ge=1)
    group_size: int = Field(default=8, ge=2)
    gamma: float = Field(default=0.5, ge=0, le=1)
    kl: float = Field(default=0.0001, ge=0)
    epochs: int | None = Field(default=None, ge=1)  # end before `updates`, after so many passes over the episodes
    rule: Rule = "strict"
    patches: int = Field(default=1, ge=-1)  # for each rollout; -1: no limit
    patch: PatchKind = "thought-free"
    teacher: str = "expert"  # writes off-policy thoughts

    @classmethod
    def _implied(cls, algorithm: str) -> dict[str, Any]:
        released = {"patches": 2, "patch": "off-policy"} if algorithm == "ui-s1-released" else {}
        return super()._implied(algorithm) | released

    @property
    def has_teacher(self) -> bool:
        return self.patch == "off-policy" and self.teacher != "expert"
