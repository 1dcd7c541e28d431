"""What a dialect must do, and the settings that a trained model records."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from tapwise.core import Action, ConfigError, Observation, Reply, Screenshot, Step
from tapwise.core.settings import Settings
from tapwise.core.types import Prompt

_FILE = "tapwise.json"


class DialectSettings(Settings):
    name: str = "tapwise"
    system_prompt: str | None = None  # None: the dialect's own
    history: int = Field(default=8, ge=0)  # past steps in the prompt
    tree: bool = False  # whether the prompt holds the UI tree
    grid: int = Field(default=1000, ge=10)  # coordinates run from 0 to grid - 1
    max_pixels: int = Field(default=1_000_000, ge=1024)  # larger screenshots are shrunk

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"format_version": 1, "dialect": self.model_dump()}, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "DialectSettings":
        """The settings that a model was trained with, or the defaults if tapwise did not train it."""
        path = folder / _FILE
        try:
            return cls.parse(json.loads(path.read_bytes())["dialect"], str(path)) if path.exists() else cls()
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} is damaged: {error}") from None


class Dialect(ABC):
    """How one model family is prompted and how it writes actions. Training and evaluation share it."""

    def __init__(self, settings: DialectSettings) -> None:
        self.settings = settings

    @abstractmethod
    def prompt(self, observation: Observation, history: Sequence[Step]) -> Prompt: ...

    @abstractmethod
    def write(self, action: Action, thought: str, size: tuple[int, int]) -> str:
        """The reply text for an action on a screenshot of this size."""

    @abstractmethod
    def parse(self, text: str, size: tuple[int, int]) -> Reply:
        """Never raises: text that holds no action gives an invalid reply."""

    def resized(self, screenshot: Screenshot) -> Screenshot:
        width, height = screenshot.size
        scale = math.sqrt(self.settings.max_pixels / (width * height))
        if scale >= 1:
            return screenshot
        return screenshot.resized((max(1, int(width * scale)), max(1, int(height * scale))))
