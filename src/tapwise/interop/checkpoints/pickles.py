"""Reads a rank's `.pt` file without running anything that it names.

torch's distributed classes are read as inert records. That needs no process group, and does not depend on the
private fields of the installed torch, which are not those of the torch that wrote the file.
"""

import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, serialization

from tapwise.core import CheckpointError


class Record:
    def __new__(cls, *_: Any) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class Shard(Record):
    pass


class Replicate(Record):
    pass


class Distributed(Tensor):
    """A DTensor: the whole tensor's shape, and one rank's share of its values."""

    _local_tensor: Tensor
    _spec: Record

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


_DISTRIBUTED = {
    "tensor.DTensor": Distributed,
    "tensor.placement_types.Shard": Shard,
    "tensor.placement_types.Replicate": Replicate,
    "tensor.placement_types.Partial": Record,
    "tensor.placement_types._StridedShard": Record,
    "tensor._dtensor_spec.DTensorSpec": Record,
    "tensor._dtensor_spec.TensorMeta": Record,
    "tensor._dtensor_spec.ShardOrderEntry": Record,
    "device_mesh.DeviceMesh": Record,
    "_mesh_layout._MeshLayout": Record,
    "_mesh_layout._FlatLayout": Record,
}
_ALLOWED: list[Any] = [(kind, f"torch.distributed.{name}") for name, kind in _DISTRIBUTED.items()]
_ALLOWED.append((Record, "_io.BytesIO"))  # Transformer Engine's `_extra_state`


@contextmanager
def _only_records() -> Iterator[None]:
    """Imported libraries add to torch's allow-list, some under the names above."""
    others = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals(_ALLOWED):
            yield
    finally:
        serialization.add_safe_globals(others)


def read_pickle(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise CheckpointError(f"{path} is cut short, or was not written by torch.save")
    try:
        with _only_records():
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it refers to {named[1]}, and only tensors are read" if named else "it holds more than tensors"
        raise CheckpointError(f"{path} was not loaded: {reason}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{path} is damaged: {error!r:.200}") from None


def state_dicts(contents: Sequence[Any], paths: Sequence[Path]) -> list[dict[str, Tensor]]:
    """The tensors of ranks that each hold a share of the same ones."""
    states: list[dict[str, Tensor]] = []
    for content, path in zip(contents, paths, strict=True):
        if not isinstance(content, dict) or not all(isinstance(name, str) for name in content):
            raise CheckpointError(f"{path} does not hold a model's state dict")
        states.append({name: value for name, value in content.items() if not name.endswith("_extra_state")})
        if odd := [name for name, value in states[-1].items() if not isinstance(value, Tensor)]:
            raise CheckpointError(f"{path} does not hold a model's state dict: {odd[0]} is not a tensor")
        if odd := sorted(states[-1].keys() ^ states[0].keys()):
            raise CheckpointError(f"{path} and {paths[0]} hold different tensors: only one has {odd[0]}")
    return states
