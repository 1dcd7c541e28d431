"""The flags of a training command, their defaults, and what each target cannot do."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tapwise.interop.commands.location import Count, Location, Target, Text

Files = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

UI_S1_PROJECT = "gui_traj_grpo"
PRESETS = ("uis1-7b", "uis1-32b")


class TrainSettings(Location):
    train_files: Annotated[Files, Field(min_length=1)]
    model_path: Text
    val_files: Files = []  # noqa: RUF012  pydantic copies it
    target: Target = "ui-s1"
    algorithm: Literal["ui-s1", "grpo", "dapo", "ppo", "gigpo"] | None = None
    preset: Text = PRESETS[0]
    engine: Literal["vllm", "sglang"] = "vllm"
    gpus_per_node: Count = 8
    nnodes: Count = 1
    train_batch_size: Count | None = None
    val_batch_size: Count | None = None
    rollouts: Count | None = None
    max_prompt_length: Count = 12288
    max_response_length: Count = 512
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    patch_threshold: Annotated[int, Field(ge=-1)] | None = None
    mode: Literal["mean_std_norm", "mean_norm"] | None = None
    filter_groups: bool | None = None
    std_threshold: Annotated[float, Field(ge=0)] | None = None
    project_name: Text | None = None
    experiment_name: Text | None = None
    config_path: Text | None = None
    config_name: Text | None = None
    extra: list[str] = []  # noqa: RUF012

    @property
    def method(self) -> str:
        return self.algorithm or ("ui-s1" if self.target == "ui-s1" else "grpo")

    @property
    def large(self) -> bool:
        return self.preset == PRESETS[1]

    @property
    def gpus(self) -> int:
        return self.gpus_per_node * self.nnodes

    @property
    def group(self) -> int:
        return self.rollouts or (1 if self.method == "ppo" else 8)

    @property
    def filters(self) -> bool:
        return self.method in ("ui-s1", "dapo") if self.filter_groups is None else self.filter_groups

    @property
    def context(self) -> int:
        return max(self.max_prompt_length + self.max_response_length, 0 if self.large else 32768)

    @property
    def least_batch(self) -> int:
        """The fewest tasks whose rollouts divide evenly among the GPUs."""
        return self.gpus // math.gcd(self.gpus, self.group)

    @property
    def batch(self) -> int:
        released = self.nnodes * (1 if self.large else 8)
        return self.train_batch_size or released + -released % self.least_batch

    @model_validator(mode="after")
    def _target_can_do_it(self) -> Self:
        if self.method == "gigpo":
            raise ValueError("neither UI-S1 nor verl 0.9.1 has a GiGPO estimator; `tapwise train` has one")
        if self.target == "verl" and self.method == "ui-s1":
            raise ValueError("verl has no semi-online rollouts or uis1 estimator; use --target ui-s1")
        if self.target == "ui-s1" and max(len(self.train_files), len(self.val_files)) > 1:
            raise ValueError("UI-S1 reads one training file and one validation file; join yours with cat")
        if self.group == 1 and (self.method != "ppo" or self.filters):
            compares = "--filter-groups" if self.method == "ppo" else self.method
            raise ValueError(f"{compares} compares the rollouts of a task, so it needs --rollouts 2 or more, not 1")
        for flag, value, applies, where in (
            ("--gamma", self.gamma, self.method in ("ui-s1", "ppo"), "--algorithm ui-s1 or ppo"),
            ("--mode", self.mode, self.method == "ui-s1", "--algorithm ui-s1"),
            ("--patch-threshold", self.patch_threshold, self.target == "ui-s1", "--target ui-s1"),
            ("--std-threshold", self.std_threshold, self.target == "ui-s1" and self.filters, "UI-S1's group filter"),
        ):
            if value is not None and not applies:
                raise ValueError(f"{flag} has an effect only with {where}")
        return self
