"""The commands, as separate processes."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tapwise.training.metrics import read_metrics

COMMAND = [sys.executable, "-m", "tapwise"]


def tapwise(*arguments, status=0, cwd=None):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize(("policy", "success"), [("expert", 1.0), ("noop", 0.0)])
def test_eval_scores_the_expert_and_noop_exactly(tmp_path, policy, success):
    done = tapwise(
        "eval", "--env", "sim", "--suite", "starter", "--policy", policy, "--episodes", 36, "--out", tmp_path
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [summary[key] for key in ("success", "episodes", "templates", "env_errors")] == [success, 36, 12, 0]
    assert summary["false_claims"] == 36 * (1 - success) and f"{success:.3f}" in done.stdout
    assert "not an empty folder" in tapwise("eval", "--policy", policy, "--out", tmp_path, status=2).stderr


def test_commands_without_a_model_do_not_import_torch(tmp_path):
    for arguments in (
        ["data", "record", "--episodes", "2", "--out", tmp_path],
        ["train", "nonesuch", "--out", tmp_path],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
        )
        assert "tapwise.rollout" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "smoke", "--set", "rl.updatse=3"], "did you mean 'updates'"),
        (["train", "smoke", "--set", "rl.updates"], "KEY=VALUE"),
        (["train", "smoke", "--set", 'data.files=[{path="gone.jsonl"}]'], "cannot read gone.jsonl"),
        (["train", "smoke", "--set", "model.path=/no/such/folder"], "/no/such/folder"),
        (["eval", "--policy", "expert", "--suite", "startre"], "did you mean 'starter'"),
    ],
)
def test_bad_input_exits_with_2_and_starts_no_run(tmp_path, arguments, message):
    assert message in tapwise(*arguments, "--out", tmp_path, status=2).stderr
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_the_environment_in_the_docs_passes_the_checker_and_trains(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "environments.md").read_text()
    (tmp_path / "halves.py").write_text(page.split("```python\n")[1].split("```")[0])
    assert "follows the protocol" in tapwise("check-env", "halves:Halves", cwd=tmp_path).stdout
    (line,) = (line for line in page.splitlines() if "env.name=halves" in line)
    assert "before_after.gif" in tapwise(*shlex.split(line)[1:], cwd=tmp_path).stdout


def interrupt(arguments, out, pattern, delay, how):
    process = subprocess.Popen([*COMMAND, *arguments, "--out", out], stderr=subprocess.PIPE, text=True)
    while not any(out.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    time.sleep(delay)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0


@pytest.mark.parametrize(
    ("settings", "moments"),
    [
        (
            [],
            [
                ("run.json", 0, signal.SIGKILL),
                ("checkpoints/1-sft-0000008", 0.1, signal.SIGINT),
                ("checkpoints/2-reason-0000016*", 0, signal.SIGKILL),  # while it is being written
                ("checkpoints/3-rl-0000002", 0.2, signal.SIGINT),
                ("checkpoints/3-rl-0000004", 0.1, signal.SIGKILL),
                ("model*", 0, signal.SIGKILL),
            ],
        ),
        (
            [
                f"--set={key}"
                for key in (
                    "model.lora_rank=8",
                    "model.train_vision=true",
                    "rl.groups=2",
                    "sft.epochs=1",
                    "reason.epochs=2",
                    "reason.rounds=0",
                )
            ],
            [("checkpoints/3-rl-0000002", 0.1, signal.SIGKILL)],
        ),
    ],
    ids=["full", "lora"],
)
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, settings, moments):
    arguments, whole, broken = (
        ["train", "smoke", "--set=eval.episodes=4", *settings],
        tmp_path / "whole",
        tmp_path / "broken",
    )
    tapwise(*arguments, "--out", whole)
    for moment in moments:
        interrupt(arguments, broken, *moment)
    assert "resuming from" in tapwise(*arguments, "--out", broken).stderr
    last = "checkpoints/3-rl-0000006/learner.safetensors"
    for name in ("model/model.safetensors", last, "episodes.jsonl", "evaluation.jsonl"):
        assert (whole / name).read_bytes() == (broken / name).read_bytes(), name
    one, other = (
        [{k: v for k, v in row.items() if "seconds" not in k} for row in read_metrics(out)] for out in (whole, broken)
    )
    assert one == other
