"""Who gets what: the rows of a tensor, and the samples of an update. Imports no torch."""

from collections.abc import Callable, Hashable, Sequence


def rows_of(count: int, rank: int, world: int) -> slice:
    """The rows that FSDP2 gives a rank. The last ranks may get fewer, or none."""
    size = -(-count // world)
    return slice(min(count, rank * size), min(count, (rank + 1) * size))


def balance(groups: Sequence[Hashable], cost: Callable[[list[int]], int], world: int) -> list[list[int]]:
    """Each rank's indices into `groups`. A group stays whole; the costliest left goes to the rank with the least.

    No two ranks then differ by more than the cost of one group.
    """
    members: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    shares, loads = [list[int]() for _ in range(world)], [0] * world
    for load, indices in sorted(((cost(own), own) for own in members.values()), key=lambda pair: -pair[0]):
        rank = loads.index(min(loads))
        shares[rank] += indices
        loads[rank] += load
    return shares
