"""The learner of several processes: its parts, then two ranks under torchrun and on Ray."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import sharded_cases as cases
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import noise, prompts

from tapwise.core import CheckpointError
from tapwise.core.errors import LearnerLostError
from tapwise.core.types import Message, Sample
from tapwise.learner import parcels
from tapwise.learner.shares import balance, rows_of
from tapwise.learner.state import read_state, write_state
from tapwise.learner.team import Solo

TESTS = Path(__file__).parent
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs"))]
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 1000))), st.integers(1, 5))
def test_groups_stay_whole_and_ranks_differ_by_one_group_at_most(items, world):
    def cost(rows):
        return sum(items[i][1] for i in rows)

    shares = balance([group for group, _ in items], cost, world)
    assert len(shares) == world and sorted(i for share in shares for i in share) == list(range(len(items)))
    homes = {(items[i][0], rank) for rank, share in enumerate(shares) for i in share}
    assert len(homes) == len(dict(items))
    largest = max(sum(tokens for own, tokens in items if own == group) for group in range(10))
    assert max(map(cost, shares)) - min(map(cost, shares)) <= largest


def test_the_costliest_group_is_placed_first():
    assert balance("abc", lambda rows: [1, 1, 2][rows[0]], 2) == [[2], [0, 1]]


@pytest.mark.parametrize(("saved", "world"), [(1, 3), (3, 1), (3, 2), (2, 5), (8, 3)])
def test_state_saved_by_any_ranks_gives_any_others_their_rows(tmp_path, saved, world):
    whole = {str(count): torch.arange(2.0 * count).view(count, 2) for count in range(1, 12)}
    for rank in range(saved):
        own = {key: tensor[rows_of(len(tensor), rank, saved)] for key, tensor in whole.items()}
        write_state(own | {"step": torch.tensor(4.0)}, tmp_path, rank, saved)
    for rank in range(world):
        found = dict(read_state(tmp_path, rank, world, lambda key: key == "step"))
        assert found.pop("step") == 4
        chunks = {key: [*tensor.chunk(world), *[tensor[:0]] * world][rank] for key, tensor in whole.items()}
        torch.testing.assert_close(found, chunks, atol=0, rtol=0)
    (last := max(tmp_path.iterdir())).write_bytes(last.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="learner's state"):
        dict(read_state(tmp_path, 0, world, lambda key: key == "step"))


def test_a_screenshot_travels_once_while_it_is_held_and_keeps_its_digest(monkeypatch):
    screens = [noise(i, 30, 30).resized((20, 20)) for i in range(5)]
    monkeypatch.setattr(parcels, "_HELD_BYTES", 3 * max(len(screen.png()) for screen in screens))
    sender, receiver, sent = parcels.Sender(), parcels.Receiver(), []
    for wanted in ([0, 1, 0], [1, 0], [0, 1, 2, 3, 4], [4, 0]):
        batch = [Sample((Message("user", ("goal", screens[i])),), (i,), 1.0) for i in wanted]
        parcel = pickle.loads(pickle.dumps(sender.pack(batch)))
        sent.append(sum(bool(png) for *_, png in parcel.screens))
        assert (received := receiver.unpack(parcel)) == batch
        assert [s.prompt[0].parts[1].image() for s in received] == [screens[i].image() for i in wanted]
    assert sent == [2, 0, 3, 1]


@contextmanager
def torchrun(*arguments):
    command = [sys.executable, TESTS / "loopback_torchrun.py", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for own in [*psutil.Process(process.pid).children(), process] if process.poll() is None else ():
                    own.kill()


def outcome(*arguments):
    with torchrun(*arguments) as process:
        output = process.communicate(timeout=1800)[0]
        return process.returncode, output


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_update_as_one_process_does(tiny_model, tmp_path, device):
    models = {"pocket": "pocket"} | {family: tiny_model(family) for family in ("qwen2_5_vl", "qwen3_vl")}
    wanted = cases.CASES if device == "cpu" else cases.CASES[:-1]  # on a GPU, a bad index ends the process
    _, output = outcome(TESTS / "sharded_cases.py", tmp_path, device, json.dumps(models), *wanted)
    for case in wanted:
        assert (tmp_path / f"{case}.txt").exists(), output
        assert not (failure := (tmp_path / f"{case}.txt").read_text()), f"{case}: {failure}"


FROZEN = """
import os, signal
from tapwise.learner.settings import is_follower
from tapwise.learner import torchrun
if is_follower():
    torchrun.follow()
with torchrun.leading():
    (led,) = torchrun._led
    print("frozen", led.processes[1][1], flush=True)
    os.kill(led.processes[1][1], signal.SIGSTOP)
    led.timeout = 1
"""


def test_under_torchrun_a_frozen_rank_is_noticed_and_killed(tmp_path):
    (script := tmp_path / "frozen.py").write_text(FROZEN)
    status, output = outcome("--shutdown-timeout=9999", script)
    assert status and "rank 1 has been silent" in output
    assert gone(int(output.split("frozen ")[1].split()[0]))


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_on_ray_update_and_their_errors_freezes_and_deaths_reach_the_driver(tiny_model, tmp_path, device):
    vlm, plain = (cases.load(tiny_model("qwen2_5_vl"), device) for _ in range(2))
    solo = cases.begin(Solo(plain), plain)
    with cases.sharded(vlm) as team:
        cases.assert_same_updates(cases.begin(team, vlm), vlm, solo, plain, cases.batches()[:2])
        assert team.values(prompts()) == pytest.approx(solo.values(prompts()), abs=1e-4)
        ranks, (first, second) = team.ranks, (pid for _, pid in team.ranks.processes)
        with pytest.raises(CheckpointError, match="learner's state"):
            cases.begin(team, vlm, tmp_path)
        os.kill(second, signal.SIGSTOP)
        usual, ranks.timeout = ranks.timeout, 1
        with pytest.raises(LearnerLostError, match="has been silent"):
            ranks.call("rest", [(), ()])
        os.kill(first, signal.SIGKILL)
        ranks.timeout = usual
        with pytest.raises(LearnerLostError, match="rank 0 died"):
            ranks.call("rest", [(), ()])
    assert gone(first) and gone(second)
