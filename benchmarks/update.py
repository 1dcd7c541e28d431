"""One RL update of SmolVLM-256M for a group on one screen: the fast path against the plain path.

Both sides run `Learner.update` (forward, backward, clipping, AdamW) in fp32 with a frozen vision tower, one
512-pixel tile, a prompt of about 300 tokens, distinct 32-token replies and cold caches, in alternation.
"""

import argparse
import asyncio
import json
import platform
import random
import statistics
import time

import torch
from rich.console import Console
from rich.table import Table

from tapwise.core import Task
from tapwise.core.types import Sample
from tapwise.dialects import DialectSettings, make_dialect
from tapwise.envs.sim import SimEnv
from tapwise.learner.learner import Learner, Objective
from tapwise.models.settings import ModelSettings
from tapwise.models.vlm import Vlm

REPLY_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    sides = {}
    for name in ("plain", "fast"):
        vlm = Vlm(ModelSettings(path=options.model, precision="fp32", tile_pixels=512, fast_path=name == "fast"))
        sides[name] = vlm, Learner(vlm, Objective())
    dialect, rng = make_dialect(DialectSettings(tree=True)), random.Random(0)

    def group(seed: int) -> list[Sample]:
        """A new screen each time, so that no cache helps."""
        observation = asyncio.run(SimEnv(width=1080, height=2400).reset(Task("contacts.call", seed)))
        prompt = dialect.prompt(observation, [])
        replies = [tuple(rng.sample(range(1000, 40_000), REPLY_TOKENS)) for _ in range(options.group)]
        return [Sample(prompt, reply, 1 / options.group, rng.gauss(), (-25.0,) * REPLY_TOKENS) for reply in replies]

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    gaps = []
    for repeat in range(options.repeats + 1):  # the first pass warms up, on two samples
        samples, norms = group(repeat)[: None if repeat else 2], []
        for name, (_, learner) in sides.items():
            started = time.perf_counter()
            norms.append(learner.update(samples, lr=0.0)["grad_norm"])
            seconds[name] += [time.perf_counter() - started] if repeat else []
        gaps.append(abs(norms[1] / norms[0] - 1))

    medians = {name: statistics.median(times) for name, times in seconds.items()}
    table = Table("path", "median seconds", "fastest", "slowest")
    for name, times in seconds.items():
        table.add_row(name, *(f"{value:.2f}" for value in (medians[name], min(times), max(times))))
    Console().print(table)
    result = {
        "ratio": medians["plain"] / medians["fast"],
        "plain_seconds": medians["plain"],
        "fast_seconds": medians["fast"],
        "grad_norm_difference": max(gaps),
        "group": options.group,
        "prompt_tokens": vlm.encoder.length(samples[0].prompt),
        "reply_tokens": REPLY_TOKENS,
        "device": str(vlm.device),
        "threads": torch.get_num_threads(),
        "machine": platform.machine(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
