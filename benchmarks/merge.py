"""The memory and time that merging takes, against loading every shard and concatenating. Linux only.

FSDP2 processes write a random Qwen2 model's shards. Each way of merging then runs in a fresh process, and its memory
is counted above what its imports took. Resident memory includes pages mapped from files, which the kernel drops when
it needs room; private memory is what has to fit. Only tapwise's figures include loading the result and running it.
"""

import argparse
import json
import os
import platform
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tapwise.interop.checkpoints.merge import merge_checkpoint
from tapwise.interop.checkpoints.reading import Source
from tapwise.models.folders import POCKET, copy_companions

RANKS = 2
MB = 1e6


def write_rank(rank: int, config: transformers.Qwen2Config, actor: Path) -> None:
    torch.distributed.init_process_group("gloo", f"file://{actor}/store", rank=rank, world_size=RANKS)
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(config)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",)))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().uniform_(-0.02, 0.02)
    torch.save(model.state_dict(), actor / f"model_world_size_{RANKS}_rank_{rank}.pt")
    torch.distributed.destroy_process_group()


def with_tapwise(actor: Path, out: Path) -> None:
    merge_checkpoint(Source(actor), out)


def all_at_once(actor: Path, out: Path) -> None:
    ranks = [torch.load(path, weights_only=False) for path in sorted(actor.glob("*.pt"))]  # written just above
    save_file({name: torch.cat([rank[name].to_local() for rank in ranks]) for name in ranks[0]}, out)


def memory(pid: int) -> dict[str, int]:
    status = Path(f"/proc/{pid}/status").read_text()
    return {key: 1024 * int(size) for key, size in re.findall(r"(VmRSS|VmHWM|RssAnon):\s+(\d+)", status)}


def run_when_told(way, actor: Path, out: Path, pipe) -> None:
    pipe.send("ready")
    pipe.recv()
    way(actor, out)
    pipe.send("done")
    pipe.recv()


def measure(way, actor: Path, out: Path) -> dict[str, float]:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=run_when_told, args=(way, actor, out, theirs))).start()
    theirs.close()
    ours.recv()
    before, private, start = memory(process.pid), 0, time.perf_counter()
    ours.send("go")
    while not ours.poll(0.005):
        private = max(private, memory(process.pid).get("RssAnon", 0))
    ours.recv()
    seconds, resident = time.perf_counter() - start, memory(process.pid)["VmHWM"]
    ours.send("stop")
    process.join()
    return {
        "seconds": seconds,
        "resident_mb": (resident - before["VmRSS"]) / MB,
        "private_mb": (private - before["RssAnon"]) / MB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="61 MB each")
    layers = parser.parse_args().layers
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.Qwen2Config(vocab_size=16_000, num_hidden_layers=layers, **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(actor := Path(scratch, "actor"))
        copy_companions(POCKET, actor)
        torch.multiprocessing.start_processes(write_rank, (config, actor), RANKS, start_method="fork")
        model_mb = sum(path.stat().st_size for path in actor.glob("*.pt")) / MB
        ways = {"tapwise": with_tapwise, "all_at_once": all_at_once}
        results = {name: measure(way, actor, Path(scratch, name)) for name, way in ways.items()}
    table = Table("merger", "seconds", "peak resident", "peak private", title=f"A {model_mb:.0f} MB model")
    for name, result in results.items():
        peaks = (f"{result[key]:.0f} MB, {result[key] / model_mb:.2f} copies" for key in ("resident_mb", "private_mb"))
        table.add_row(name, f"{result['seconds']:.1f}", *peaks)
    Console().print(table)
    machine = {"machine": platform.machine(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    print(json.dumps({"model_mb": model_mb, "ranks": RANKS, **results, **machine}))


if __name__ == "__main__":
    main()
