"""Checks training on a GPU, with Qwen2.5-VL at full size, random weights and 1080x2400 screenshots.

First, the two paths' gradients in bf16 are compared with each other and with the plain path's in fp32. Then one run
does SFT, an RL update and the export, and is resumed for a second update and export. It fails if a check does.
The run is written to a temporary folder, which TMPDIR can move: allow about 40 GB for 3b and 90 GB for 7b.
"""

import argparse
import gc
import json
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from random_qwen import LIMITS, SIZES, write_model
from rich.console import Console
from rich.table import Table
from safetensors import safe_open
from update import take_path
from update_batches import HEIGHT, WIDTH, Writer, screens

from tapwise.core import TapwiseError
from tapwise.learner.learner import Learner, Objective
from tapwise.models.settings import ModelSettings
from tapwise.models.vlm import Vlm
from tapwise.training.run import train

GROUP = 8
SLACK = 2  # the fast path's rounding error may be so many times the plain path's
MAX_GAP = 0.1  # between the sampler's and the learner's log-probabilities


def compare_gradients(model: dict[str, Any]) -> dict[str, float]:
    """Each difference is a share of the second gradient's norm."""
    vlm = Vlm(ModelSettings(**model))
    samples = [replace(sample, logprobs=None) for sample in Writer(vlm.encoder).one_screen(next(screens()), GROUP)]

    def gradient(fast: bool, bf16: bool) -> list[torch.Tensor]:
        take_path(vlm, fast)
        vlm.bf16 = bf16
        vlm.model.zero_grad()
        Learner(vlm, Objective()).backward(samples)
        return [parameter.grad.cpu() for parameter in vlm.trainable.values()]

    def difference(one: list[torch.Tensor], other: list[torch.Tensor]) -> float:
        gap = math.hypot(*((a - b).norm().item() for a, b in zip(one, other, strict=True)))
        return gap / math.hypot(*(b.norm().item() for b in other))

    fast, plain, exact = gradient(True, True), gradient(False, True), gradient(False, False)
    return {
        "fast_to_plain": difference(fast, plain),
        "fast_to_fp32": difference(fast, exact),
        "plain_to_fp32": difference(plain, exact),
    }


def run(model: dict[str, Any], out: Path, updates: int, tiny: bool) -> dict[str, Any]:
    width, height = (128, 256) if tiny else (WIDTH, HEIGHT)
    recipe = out.with_suffix(".toml")
    recipe.write_text('stages = ["sft", "rl"]\n')
    settings = {f"model.{key}": value for key, value in model.items()} | {
        "dialect.max_pixels": WIDTH * HEIGHT,
        "env.name": "random_qwen:CoinEnv",
        "env.options.width": width,
        "env.options.height": height,
        "env.templates": ["contacts.call"],
        "keep_checkpoints": 2,
        "env.devices": GROUP,
        "data.demonstrations": 1,
        "eval.episodes": 1,
        "sft.epochs": 1,
        "sft.validate_every": 0,
        "rl.algorithm": "grpo",
        "rl.updates": updates,
        "rl.tasks": 4,
        "rl.groups": 2,
        "rl.group_size": GROUP,
        "rl.validate_every": 0,
    }
    if tiny:
        settings |= {"model.micro_batch_tokens": 256, "model.max_prompt_tokens": 256, "dialect.system_prompt": ""}
        settings["model.max_reply_tokens"] = 16
    gc.collect()  # the model before this one
    started = time.perf_counter()
    train(recipe, out, settings)
    return {
        "seconds": time.perf_counter() - started,
        "updates": [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()],
        "exported": {path.name: path.stat().st_mtime_ns for path in (out / "model").glob("*.safetensors")},
    }


def check(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    model = LIMITS | {"path": write_model(options.size, scratch / "qwen", options.device), "device": options.device}
    model |= {"lora_rank": options.lora_rank, "activation_checkpointing": True, "flex_attention": not options.no_flex}
    gradients = compare_gradients(model)
    first, second = (run(model, scratch / "run", updates, options.size == "tiny") for updates in (1, 2))
    sft, rl = ([row for row in second["updates"] if row["stage"] == stage] for stage in ("sft", "rl"))

    def learned(rows: list[dict[str, Any]]) -> bool:
        return bool(rows) and all(not row["skipped"] and row["grad_norm"] > 0 for row in rows)

    with safe_open(max((scratch / "run" / "checkpoints").iterdir()) / "learner.safetensors", "pt") as state:
        steps = {state.get_tensor(key).item() for key in state.keys() if key.startswith("step/")}  # noqa: SIM118
    went_on = second["updates"][:-1] == first["updates"] and [row["update"] for row in rl] == [1, 2]
    gap, cuda = max(row["logprob_gap"] for row in rl), options.device == "cuda"
    return {
        "checks": {
            "gradients": gradients["fast_to_fp32"] <= SLACK * gradients["plain_to_fp32"],
            "sft": learned(sft),
            "rl": learned(rl) and gap < MAX_GAP,
            "resume": went_on and steps == {2},  # the optimiser counts the update before the break
            # A run exports only a model that it has loaded again, and that scores a reply as the trained one does.
            "export": bool(first["exported"] and second["exported"]) and first["exported"] != second["exported"],
        },
        **gradients,
        "logprob_gap": gap,
        "run_seconds": first["seconds"],
        "resume_seconds": second["seconds"],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if cuda else None,
        "size": options.size,
        "lora_rank": options.lora_rank,
        "device": torch.cuda.get_device_name() if cuda else "cpu",
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="3b")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default CUDA, or for tiny whatever there is")
    parser.add_argument(
        "--lora-rank", type=int, default=16, help="0 trains all of the decoder, and needs far more room"
    )
    parser.add_argument("--no-flex", action="store_true", help="use the attention that the CPU uses")
    options = parser.parse_args(arguments)
    options.device = options.device or ("cuda" if torch.cuda.is_available() or options.size != "tiny" else "cpu")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --size tiny tries the same code on the CPU")
    try:
        with TemporaryDirectory() as scratch:
            result = check(options, Path(scratch))
    except TapwiseError as error:
        sys.exit(str(error))
    table = Table("what", "result")
    for name, holds in result["checks"].items():
        table.add_row(name, "passed" if holds else "FAILED")
    for name, value in result.items():
        if isinstance(value, float):
            table.add_row(name, f"{value:.3g}")
    Console().print(table)
    print(json.dumps(result))
    if not all(result["checks"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
