"""Joins the shards that FSDP's ranks saved."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from tapwise.core import CheckpointError
from tapwise.interop.checkpoints.layout import Layout
from tapwise.interop.checkpoints.pickles import Distributed, Replicate, Shard, read_pickle, state_dicts
from tapwise.models.stored import Stored, Weights, joined, whole


def read_fsdp(layout: Layout) -> Weights:
    ranks = state_dicts([read_pickle(path) for path in layout.shards], layout.shards)
    return {name: _join(name, [rank[name] for rank in ranks], layout.shards) for name in ranks[0]}


def _join(name: str, pieces: list[Tensor], paths: Sequence[Path]) -> Stored:
    label = f"{name} in {paths[0].parent}"
    if not any(isinstance(piece, Distributed) for piece in pieces):
        # A plain tensor does not say whether it is a slice of a parameter or a copy of a buffer.
        copy = whole(pieces[0])
        return replace(joined(pieces, 0, label), otherwise=copy) if pieces[0].ndim else copy

    shares: dict[tuple[int, ...], tuple[Tensor, Path]] = {}
    for piece, path in zip(pieces, paths, strict=True):
        local, place, placements = _share(name, piece, path)
        if place in shares:
            raise CheckpointError(f"{path} and {shares[place][1]} were written by the same rank")
        shares[place] = local, path
    axes = [axis for axis, placement in enumerate(placements) if not isinstance(placement, Replicate)]
    if not axes:
        return whole(shares[min(shares)][0])
    if len(axes) > 1 or not isinstance(shard := placements[axes[0]], Shard):
        raise CheckpointError(f"{label} is partial or tensor-parallel; the mesh must be (fsdp,) or (ddp, fsdp)")
    first_replica = [shares[place][0] for place in sorted(shares) if sum(place) == place[axes[0]]]
    stored = joined(first_replica, shard.fields["dim"], label)
    if stored.shape != pieces[0].shape:
        raise CheckpointError(f"the shards of {label} add up to {list(stored.shape)}, not {list(pieces[0].shape)}")
    return stored


def _share(name: str, piece: Tensor, path: Path) -> tuple[Tensor, tuple[int, ...], tuple[object, ...]]:
    """A rank's values, its place in the mesh, and how the tensor is spread along each axis of the mesh."""
    try:
        if isinstance(piece, Distributed):
            spec = piece._spec.fields
            return piece._local_tensor, tuple(spec["mesh"].fields["_coordinate_on_dim"]), tuple(spec["placements"])
    except (AttributeError, KeyError, TypeError):
        pass
    raise CheckpointError(f"{path} does not say which share of {name} it holds")
