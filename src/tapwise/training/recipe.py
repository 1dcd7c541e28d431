"""Recipes: every setting of a run, validated before any work starts."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tapwise.algorithms.credit import Spa
from tapwise.core import ConfigError
from tapwise.core.settings import Settings, assign, suggest
from tapwise.dialects import DialectSettings, make_dialect
from tapwise.envs.settings import EnvSettings
from tapwise.models.settings import ModelSettings

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
MAX_BYTES = 1 << 20


class DataFile(Settings):
    path: str
    weight: float = Field(default=1.0, gt=0, le=1000)  # how many times an epoch each of its steps is seen
    image_root: str | None = None
    include_failed: bool = False


class DataSettings(Settings):
    demonstrations: int = Field(default=0, ge=0)  # episodes to record from the environment's expert
    files: list[DataFile] = Field(default_factory=list)


class EvalSettings(Settings):
    episodes: int = Field(default=300, ge=1, le=10**6)  # of the test split, after each stage
    validation_episodes: int = Field(default=60, ge=1, le=10**6)
    held_out: list[str] = Field(default_factory=list)  # episode files that training data must not overlap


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


class ReasonSettings(SftSettings):
    teacher: str = "expert"
    samples: int = Field(default=4, ge=1)  # for each step, from the teacher and in each round
    temperature: float = Field(default=1.0, ge=0)
    rounds: int = Field(default=1, ge=0)
    round_epochs: int = Field(default=1, ge=1)


class RlSettings(StageSettings):
    validate_every: int = Field(default=10, ge=0)
    checkpoint_every: int = Field(default=10, ge=1)
    updates: int = Field(default=100, ge=1)
    tasks: int = Field(default=2000, ge=1, le=10**7)  # instances in the pool
    groups: int = Field(default=16, ge=1)  # for each update
    group_size: int = Field(default=16, ge=2)
    temperature: float = Field(default=1.0, gt=0)
    clip: float = Field(default=0.2, gt=0)
    kl: float = Field(default=0.001, ge=0)
    max_kl: float = Field(default=2.0, gt=0)  # for a token, on average
    skip_flat_groups: bool = False  # saves their compute, and loses only their KL term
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
    save_episodes_every: int = Field(default=1, ge=0)  # updates; 0: never

    @field_validator("spa", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        """It takes true and false, as the other parts do."""
        return ("paper" if value else "off") if isinstance(value, bool) else value


class Recipe(Settings):
    format_version: Literal[1] = 1
    seed: int = Field(default=0, ge=0, lt=2**63)
    stages: list[Literal["sft", "reason", "rl"]] = Field(default=["sft", "reason", "rl"], min_length=1)
    keep_checkpoints: int = Field(default=3, ge=2)  # the latest ones, besides each stage's best
    model: ModelSettings = ModelSettings()
    dialect: DialectSettings = DialectSettings()  # keys left out keep the values that the model records
    env: EnvSettings = EnvSettings()
    data: DataSettings = DataSettings()
    eval: EvalSettings = EvalSettings()
    sft: SftSettings = SftSettings()
    reason: ReasonSettings = ReasonSettings()
    rl: RlSettings = RlSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.stages)) < len(self.stages):
            raise ValueError(f"stages names a stage twice: {self.stages}")
        if {"sft", "reason"} & set(self.stages) and not (self.data.demonstrations or self.data.files):
            raise ValueError(f"stages {self.stages} need episodes: set data.demonstrations or data.files")
        make_dialect(self.dialect)
        return self

    def table(self) -> dict[str, Any]:
        """A table that parses to this recipe again, even if the defaults change."""
        return self.model_dump(mode="json") | {"dialect": self.dialect.model_dump(exclude_unset=True)}

    def flat(self) -> dict[str, Any]:
        """The table by dotted keys."""
        return dict(_flatten(self.table()))


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a TOML file or a built-in recipe, and set the dotted keys of `overrides`."""
    path = Path(name) if Path(name).is_file() else BUILT_IN.get(str(name).lower())
    if path is None:
        raise ConfigError(f"{str(name)!r} is no file and no built-in recipe, {suggest(str(name), BUILT_IN)}")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than a recipe may be ({MAX_BYTES:,} bytes)")
    try:
        table = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    assign(table, overrides or {})
    return Recipe.parse(table, str(name), {key: n for key, n in _key_lines(text) if key not in (overrides or {})})


def _key_lines(text: str) -> Iterator[tuple[str, int]]:
    """Where the plainly written keys stand, for error messages: tomllib does not say."""
    prefix, items = "", Counter[str]()
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[(\[?)\s*([\w.-]+)\s*\]", line):
            yield header[2], number
            prefix = f"{header[2]}.{items[header[2]]}." if header[1] else f"{header[2]}."
            items[header[2]] += 1
        elif key := re.match(r"\s*([\w.-]+)\s*=", line):
            yield prefix + key[1], number
