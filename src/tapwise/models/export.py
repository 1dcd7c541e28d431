"""Writes a model as a plain Hugging Face folder, a part at a time."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tapwise.core import CheckpointError
from tapwise.core.files import write_json
from tapwise.core.progress import progress_bar
from tapwise.core.records import FORMAT_VERSION, read_record
from tapwise.models.files import change_config
from tapwise.models.stored import Stored, Weights, main_dtype

PART_BYTES = 128 << 20
_PARTS = 16  # of a large model: one of them is in memory at a time
BASE_DTYPES = "base_dtypes.json"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def write_model(
    folder: Path, weights: Weights, config: dict[str, Any], generation: dict[str, Any], source: Any
) -> None:
    """Of the generation settings only the token ids are kept: a server would apply the others to its requests."""
    folder.mkdir(parents=True, exist_ok=True)
    config, dtype = deepcopy(config), dtype_name(main_dtype(weights))
    change_config(config, "dtype", dtype, add="torch_dtype" not in config)
    change_config(config, "torch_dtype", dtype, add=False)
    write_json(folder / "config.json", config)
    if ids := {key: value for key, value in generation.items() if key.endswith("_token_id") and value is not None}:
        write_json(folder / "generation_config.json", ids)

    total = sum(stored.nbytes for stored in weights.values())
    parts: list[list[str]] = [[]]
    room = limit = max(PART_BYTES, total // _PARTS)
    for name, stored in weights.items():
        if parts[-1] and stored.nbytes > room:
            parts.append([])
            room = limit
        parts[-1].append(name)
        room -= stored.nbytes
    files: dict[str, str] = {}
    with progress_bar("writing weights", len(parts)) as bar:
        for number, names in enumerate(parts, 1):
            file = f"model-{number:05d}-of-{len(parts):05d}.safetensors" if len(parts) > 1 else "model.safetensors"
            with writing(folder / file):
                save_file({name: _own(name, weights[name], source) for name in names}, folder / file, {"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # it is written readable by its owner alone
            files |= dict.fromkeys(names, file)
            bar.advance()
    if len(parts) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _own(name: str, stored: Stored, source: Any) -> Tensor:
    """A copy, since safetensors refuses views of one buffer."""
    tensor = stored.load().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if tensor.is_floating_point() and tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise CheckpointError(f"{name} in {source} is NaN or infinite as {stored.dtype}")
    return tensor


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors reports a full disk as an error of its own."""
    try:
        yield
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise


def record_base_dtypes(folder: Path, weights: Weights, base: Weights, nearest: bool) -> None:
    """A checkpoint's weights are exact, so it notes how an export would round them."""
    dtypes = {name: dtype_name(base[name].dtype) for name in weights if weights[name].dtype != base[name].dtype}
    if dtypes:
        write_json(folder / BASE_DTYPES, {"format_version": FORMAT_VERSION, "nearest": nearest, "dtypes": dtypes})


def in_base_dtypes(folder: Path, weights: Weights) -> Weights:
    """The weights of a folder as its export has them."""
    if not (path := folder / BASE_DTYPES).is_file():
        return weights
    record = read_record(path, CheckpointError)
    try:
        dtypes = {name: DTYPES[dtype] for name, dtype in record["dtypes"].items()}
        return {name: stored.cast(dtypes.get(name), record["nearest"]) for name, stored in weights.items()}
    except (KeyError, AttributeError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}") from None
