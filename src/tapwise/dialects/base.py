"""What a dialect must do, and the settings that a trained model records."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic import Field

from tapwise.core import Action, Observation, Reply, Screenshot, Step
from tapwise.core.settings import Settings
from tapwise.core.types import Prompt


class DialectSettings(Settings):
    name: str = "tapwise"
    system_prompt: str | None = None  # None: the dialect's own
    history: int = Field(default=8, ge=0)  # past steps in the prompt
    tree: bool = False  # whether the prompt holds the UI tree
    grid: int = Field(default=1000, ge=10)  # coordinates run from 0 to grid - 1
    max_pixels: int = Field(default=1_000_000, ge=1024)  # larger screenshots are shrunk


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
