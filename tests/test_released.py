"""What an earlier release stored opens in this one. That release is taken from git, and run."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tapwise.data import read_episodes
from tapwise.evaluation import evaluate
from tapwise.training import train
from tapwise.training.metrics import read_metrics

FORMAT_1 = "f9558c0"
SETTINGS = {"stages": ["reason", "rl"], "reason.rounds": 0, "rl.updates": 2, "eval.episodes": 4}


def test_a_format_1_run_opens_and_goes_on(tmp_path):
    archive = subprocess.run(["git", "archive", FORMAT_1, "src"], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("the git history is absent")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path, filter="data")
    code = f"from tapwise.training import train; train('smoke', 'run', {SETTINGS})"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "src"}, check=True)
    run = tmp_path / "run"
    old = train("smoke", run, SETTINGS)
    assert "algorithm" not in old["recipe"]["rl"] and len(read_episodes(run)) == 2 * 4 * 6
    again = evaluate(str(run), tmp_path / "eval", old["recipe"]["env"], episodes=4)
    assert all(again[key] == old["stages"][-1][key] for key in ("by_template", "mean_steps"))
    train("smoke", run, SETTINGS | {"rl.updates": 3})
    before, after = read_metrics(run)[-2:]
    assert after["update"] == 3 and after["replayed"] == before["replay_buffer"] > 0
