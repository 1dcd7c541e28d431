"""Keyed randomness, and the split of task seeds into training, validation and test."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Literal

from tapwise.core.types import Task

Split = Literal["train", "validation", "test"]

SEEDS: dict[Split, range] = {
    "test": range(10**8),
    "validation": range(10**8, 2 * 10**8),
    "train": range(2 * 10**8, 2**31),
}


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on the key alone, in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def by_turns(apps: Mapping[str, str], *key: int | str) -> list[str]:
    """Given each template's app: the templates, shuffled, with the apps taking turns. So any first few are spread."""
    groups = defaultdict(list)
    for name in sorted(apps, key=lambda name: derive_seed(name, *key)):
        groups[apps[name]].append(name)
    return [name for turn in zip_longest(*groups.values()) for name in turn if name is not None]


def draw_tasks(templates: Iterable[str], split: Split, count: int, *key: int | str) -> list[Task]:
    """`count` distinct instances from a split, spread evenly over the templates."""
    names, seeds = list(templates), SEEDS[split]
    start = derive_seed(split, *key)
    return [Task(names[i % len(names)], seeds[(start + i) % len(seeds)]) for i in range(count)]
