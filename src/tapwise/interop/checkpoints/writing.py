"""Writes a model's weights a part at a time, into a folder that appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tapwise.core import CheckpointError, TapwiseError
from tapwise.core.files import PARTIAL, atomic, write_json
from tapwise.core.progress import progress_bar
from tapwise.interop.checkpoints.tensors import Stored, Weights

PART_BYTES = 128 << 20
_PARTS = 16  # of a large model: one of them is in memory at a time


def check_target(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CheckpointError(f"{target} exists and is not an empty folder; choose another --target-dir")
    if not (home := _nearest(target)).is_dir():
        raise CheckpointError(f"cannot make {target}: {home} is not a folder")


def _nearest(target: Path) -> Path:
    return next(path for path in (target, *target.parents) if path.exists())


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, on the target's disk and under a name that is nobody else's."""
    with tempfile.TemporaryDirectory(PARTIAL, f".{target.name}.", _nearest(target)) as scratch:
        with atomic(done := Path(scratch, "model")) as folder:
            folder.mkdir()
            yield folder
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            done.rename(target)
        elif any(path != done.parent for path in target.iterdir()):
            raise CheckpointError(f"something else wrote to {target} during the merge")
        else:  # an empty folder may be a mount point, which cannot be replaced
            for path in sorted(done.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)


def write_weights(weights: Weights, folder: Path, source: Path) -> None:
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
    with progress_bar("merging", len(parts)) as bar:
        for number, names in enumerate(parts, 1):
            file = f"model-{number:05d}-of-{len(parts):05d}.safetensors" if len(parts) > 1 else "model.safetensors"
            try:
                save_file({name: _own(name, weights[name], source) for name in names}, folder / file, {"format": "pt"})
            except SafetensorError as error:
                raise TapwiseError(f"cannot write {file}: {error}") from None
            files |= dict.fromkeys(names, file)
            bar.advance()
    if len(parts) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _own(name: str, stored: Stored, source: Path) -> Tensor:
    """A copy, since safetensors refuses views of one buffer."""
    tensor = stored.load().clone(memory_format=torch.contiguous_format)
    if tensor.is_floating_point() and tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise CheckpointError(f"{name} in {source} is NaN or infinite as {stored.dtype}")
    return tensor
