"""The folder that saved play is appended to."""

import os
from pathlib import Path

from tapwise.core import ConfigError, Episode
from tapwise.core.files import appending, claimed, sync, write_json
from tapwise.core.privacy import PHYSICAL, make_private
from tapwise.core.records import FORMAT_VERSION, read_record
from tapwise.data.lines import parse
from tapwise.data.writing import append_episodes, store_screenshot
from tapwise.evaluation.folder import EPISODES

_MARKER = "play.json"


class Demonstrations:
    """The folder is made by the first save, and locked only during one, so that several pages can share it."""

    def __init__(self, folder: Path) -> None:
        self.path, self._folder = folder / EPISODES, folder
        self._refusal = ConfigError(f"{folder} is not an empty folder, nor one of saved play; choose another --out")
        self.count = 0
        if folder.exists():
            self._append([])

    def add(self, episode: Episode) -> None:
        self._append([episode])

    def _append(self, episodes: list[Episode]) -> None:
        try:
            with claimed(self._folder, _MARKER, self._refusal):
                if (self._folder / _MARKER).exists():
                    read_record(self._folder / _MARKER, ConfigError)
                write_json(self._folder / _MARKER, {"format_version": FORMAT_VERSION})
                if any(episode.details.get(PHYSICAL) for episode in episodes):
                    make_private(self._folder)
                self.count = self._mend()
                for step in (step for episode in episodes for step in episode.steps):
                    sync(self._folder / store_screenshot(self._folder, step.observation.screenshot))
                append_episodes(self.path, episodes)
                sync(self.path)
                self.count += len(episodes)
        except OSError as error:
            raise ConfigError(f"cannot write to {self._folder}: {error.strerror}") from None

    def _mend(self) -> int:
        """Count the lines. An editor may leave the last without its end; half of one, from a crash, is set aside."""
        count, last = 0, b"\n"
        with self.path.open("a+b") as file:
            file.seek(0)
            for last in file:
                count += bool(last.strip())
        if last.endswith(b"\n") or not last.strip():
            return count
        try:
            parse(last)
        except ValueError:
            with appending(self.path.with_suffix(".torn")) as file:
                file.write(last + b"\n")
            os.truncate(self.path, self.path.stat().st_size - len(last))
            return count - 1
        with appending(self.path) as file:
            file.write(b"\n")
        return count
