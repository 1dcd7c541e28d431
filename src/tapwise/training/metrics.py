"""metrics.jsonl, mirrored to TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from tapwise.core.files import remove
from tapwise.training.run_folder import FORMAT_VERSION, METRICS


def read_metrics(out: Path) -> list[dict[str, Any]]:
    with (out / METRICS).open() as file:
        return [json.loads(line) for line in file]


class MetricsLog:
    """TensorBoard's files are rebuilt at each start, so they never show updates that a crash undid."""

    def __init__(self, out: Path) -> None:
        self._path = out / METRICS
        remove(out / "tensorboard")
        self._board = SummaryWriter(out / "tensorboard", flush_secs=10)
        for row in read_metrics(out):
            self._plot(row)

    def write(self, stage: str, update: int, metrics: dict[str, float]) -> None:
        row = {"format_version": FORMAT_VERSION, "stage": stage, "update": update}
        row |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._plot(row)

    def _plot(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name not in ("format_version", "stage", "update") and value is not None:
                self._board.add_scalar(f"{row['stage']}/{name}", value, row["update"])

    def close(self) -> None:
        self._board.close()
