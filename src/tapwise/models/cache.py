"""A cache with a bound in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class SizedCache(Generic[V]):
    """Drops the least recently used values once they hold more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self._used = limit, 0
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Hashable, value: V, size: int) -> None:
        self._used += size - self._items.pop(key, (None, 0))[1]
        self._items[key] = value, size
        while self._used > self.limit:
            self._used -= self._items.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._items.clear()
        self._used = 0
