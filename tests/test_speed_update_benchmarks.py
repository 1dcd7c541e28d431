"""The commands for a GPU, at their tiny size on the CPU."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from test_fast_path import load
from tiny import prompts
from torch.utils.flop_counter import FlopCounterMode

from tapwise.core.types import Sample
from tapwise.learner.learner import Learner, Objective


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_the_update_benchmark_gives_both_paths_the_same_work(benchmark_module, capsys):
    benchmark_module("update").main(["--size", "tiny", "--rows", "screen", "--group", "2", "--repeats", "1"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["ratio"] == result["plain_seconds"] / result["fast_seconds"]
    assert result["grad_norm_difference"] < 1e-3 and 1.5 < result["rows"]["screen"]["counted_ratio"] < 2


def test_the_gpu_check_trains_resumes_and_exports(benchmark_module, capsys):
    benchmark_module("gpu").main(["--size", "tiny", "--device", "cpu"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["checks"] == dict.fromkeys(["gradients", "sft", "rl", "resume", "export"], True)
    assert 0 < result["fast_to_fp32"] < 0.1


@pytest.mark.parametrize("path", ["plain", "fast"])
def test_counted_work_is_torchs_count_and_the_unmasked_scores(benchmark_module, tiny_model, path):
    vlm = load(tiny_model("qwen2_5_vl"), fast_path=path == "fast")
    prompt = prompts()[-1]  # no image, so the scores that torch leaves out on the CPU are all the decoder's
    samples, length = [Sample(prompt, (20 + i, 30, 31), 1.0) for i in range(4)], vlm.encoder.length(prompt)
    with FlopCounterMode(display=False) as counter:
        Learner(vlm, Objective(kl=0.1)).backward(samples)
    pairs = (4 if path == "plain" else 1) * length * (length + 1) // 2 + 4 * (2 * length + 3)
    scores = pairs * 4 * 32 * 3 * 4  # two products over the hidden size, in three layers, and four passes' worth
    products = [counter.get_flop_counts()["Global"][kind] for kind in (torch.ops.aten.mm, torch.ops.aten.addmm)]
    counted = benchmark_module("update_work").Work(vlm, reference=True).count(samples)[path]
    assert counted == pytest.approx(sum(products) + scores, rel=0.001)
