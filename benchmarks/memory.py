"""Resident memory and disk use over the quickstart with ten times its RL updates.

The real command runs in a child process. Memory is that of the child and its descendants. Growth compares the median
of the second tenth of the updates with that of the last, since the bounded caches fill during the first.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Console
from rich.table import Table

from tapwise.training.recipe import load_recipe

MB = 1e6
QUICK = ["rl.updates=40", "keep_episodes=96"]


class Reading(NamedTuple):
    update: int
    memory: float
    disk: float


def resident(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total / MB


def disk(folder: Path) -> float:
    while True:
        with suppress(FileNotFoundError):  # the run renamed or pruned something meanwhile
            return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / MB


def latest_update(out: Path) -> int:
    lines = path.read_bytes().split(b"\n")[:-1] if (path := out / "metrics.jsonl").exists() else []
    return row["update"] if lines and (row := json.loads(lines[-1]))["stage"] == "rl" else 0


def watch(child: subprocess.Popen[bytes], out: Path) -> tuple[list[Reading], float]:
    """A reading after each RL update that is seen, and the peak of the whole run."""
    process, readings, peak = psutil.Process(child.pid), [Reading(0, 0, 0)], 0.0
    while child.poll() is None:
        update, memory = latest_update(out), resident(process)
        peak = max(peak, memory)
        if update > readings[-1].update and memory:
            readings.append(Reading(update, memory, disk(out)))
            if update // 20 > readings[-2].update // 20:
                print(f"update {update}: {memory:.0f} MB resident, {readings[-1].disk:.0f} MB on disk", file=sys.stderr)
        time.sleep(0.2)
    return readings[1:], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="40 updates of the smoke recipe")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `tapwise train`")
    parser.add_argument("--out", type=Path, help="a new folder to keep the run in")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists, and a resumed run would start with fresh memory")
    recipe = "smoke" if options.quick else "quickstart"
    sets = [*(QUICK if options.quick else [f"rl.updates={10 * load_recipe(recipe).rl.updates}"]), *options.set]

    with tempfile.TemporaryDirectory() as scratch:
        out, started = options.out or Path(scratch, "run"), time.monotonic()
        command = [sys.executable, "-m", "tapwise", "train", recipe, f"--out={out}", *(f"--set={s}" for s in sets)]
        with subprocess.Popen(command, stdout=sys.stderr) as child:
            try:
                readings, peak = watch(child, out)
            finally:
                child.terminate()
        if not readings:
            sys.exit("the run made no RL update")
        updates, episodes = latest_update(out), (out / "episodes.jsonl").read_bytes().count(b"\n")

    tenths = [[r for r in readings if (r.update - 1) * 10 // updates == i] for i in range(10)]
    tenths = [tenth for tenth in tenths if tenth]
    medians = [statistics.median(r.memory for r in tenth) for tenth in tenths]
    disks = [max(r.disk for r in tenth) for tenth in tenths]
    table = Table("updates", "median MB resident", "most MB resident", "most MB on disk")
    for tenth, median, size in zip(tenths, medians, disks, strict=True):
        figures = median, max(r.memory for r in tenth), size
        table.add_row(f"{tenth[0].update}-{tenth[-1].update}", *(f"{value:.0f}" for value in figures))
    Console().print(table)
    second = medians[:2][-1]
    result = {
        "updates": updates,
        "finished": child.returncode == 0,
        "growth": medians[-1] / second - 1,
        "growth_mb": medians[-1] - second,
        "first_tenth_mb": medians[0],
        "second_tenth_mb": second,
        "last_tenth_mb": medians[-1],
        "peak_mb": peak,
        "disk_mb": disks[-1],
        "disk_growth_mb": disks[-1] - disks[:2][-1],
        "episodes_kept": episodes,
        "seconds": time.monotonic() - started,
        "settings": sets,
    }
    print(json.dumps(result))
    sys.exit(child.returncode != 0)


if __name__ == "__main__":
    main()
