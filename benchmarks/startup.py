"""Times `tapwise --help` and `tapwise data validate` on a small file, in turn with a bare interpreter.

python benchmarks/startup.py [--quick]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image


def small_file(folder: Path) -> Path:
    """Ten episodes of five steps."""
    Image.new("RGB", (1080, 2400)).save(folder / "screen.png")
    action = {"action": "click", "coordinate": [540, 1200]}
    step = {"action_content": action, "screenshot": "screen.png", "check_options": action}
    path = folder / "episodes.jsonl"
    path.write_text("".join(json.dumps({"goal": f"Find item {i}", "steps": [step] * 5}) + "\n" for i in range(10)))
    return path


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(arguments: list[str], folder: str) -> tuple[float, float]:
    """Wall and CPU seconds. Bytecode is kept, as it is in an installed package, but outside the source tree."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    start, cpu = time.perf_counter(), children_cpu()
    subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, children_cpu() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    repeats = 3 if parser.parse_args().quick else 11
    samples: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "python": ["-c", "pass"],
            "help": ["-m", "tapwise", "--help"],
            "validate": ["-m", "tapwise", "data", "validate", "--jsonl", str(small_file(Path(folder)))],
        }
        for arguments in commands.values():
            run(arguments, folder)
        for _ in range(repeats):
            for name, arguments in commands.items():
                for unit, value in zip(("seconds", "cpu_seconds"), run(arguments, folder), strict=True):
                    samples.setdefault(f"{name}_{unit}", []).append(round(value, 3))
    medians = {name: statistics.median(values) for name, values in samples.items()}
    spread = {name: [min(values), max(values)] for name, values in samples.items()}
    print(f"{'':24}{'median':>9}{'least':>9}{'most':>9}")
    for name, median in medians.items():
        print(f"{name:24}" + "".join(f"{value:>9.3f}" for value in (median, *spread[name])))
    print(json.dumps(medians | {"spread": spread}))


if __name__ == "__main__":
    main()
