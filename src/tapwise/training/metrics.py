"""metrics.jsonl, mirrored to TensorBoard and to a tracker."""

import json
import math
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tapwise.core.files import appending
from tapwise.core.records import FORMAT_VERSION, parse_record
from tapwise.training.run_folder import METRICS
from tapwise.training.tracking import Tracker


def read_metrics(out: Path) -> list[dict[str, Any]]:
    with (path := out / METRICS).open("rb") as file:
        return [parse_record(line, f"{path}:{number}") for number, line in enumerate(file, 1)]


def _event(row: dict[str, Any]) -> Event:
    event = Event(wall_time=time.time(), step=row["update"])
    for name, value in row.items():
        if name not in ("format_version", "stage", "update") and value is not None:
            event.summary.value.add(tag=f"{row['stage']}/{name}", simple_value=value)
    return event


class MetricsLog:
    """TensorBoard's file is rebuilt at each start, so it never shows updates that a crash undid.

    SummaryWriter is not used: it writes in a thread, where a full disk prints a traceback and can block the caller.
    """

    def __init__(self, out: Path, tracker: Tracker | None = None) -> None:
        self._path, self._tracker, board = out / METRICS, tracker, out / "tensorboard"
        board.mkdir(exist_ok=True)
        for path in board.iterdir():
            if re.fullmatch(r"events\.out\.tfevents\.\d+\.\d+", path.name):
                path.unlink()
        self._events = board / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._plot([Event(wall_time=time.time(), file_version="brain.Event:2"), *map(_event, read_metrics(out))])

    def write(self, stage: str, update: int, metrics: dict[str, float]) -> None:
        row = {"format_version": FORMAT_VERSION, "stage": stage, "update": update}
        row |= {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with appending(self._path) as file:
            file.write(json.dumps(row).encode() + b"\n")
        self._plot([_event(row)])
        if self._tracker:
            self._tracker.log(stage, update, metrics)

    def _plot(self, events: Iterable[Event]) -> None:
        with appending(self._events) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
