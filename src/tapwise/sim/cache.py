"""Memoising within a number of bytes."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_ENTRY_BYTES = 800  # for the key and the Python objects round a value


def bounded(limit: int, size: Callable[..., int]) -> Callable[[F], F]:
    """`size` is given a result and its arguments. A full cache is emptied, so a hit needs no bookkeeping."""

    def decorate(make: F) -> F:
        used = 0

        @cache
        def cached(*args: Any) -> Any:
            nonlocal used
            result = make(*args)
            added = size(result, *args) + _ENTRY_BYTES
            used += added
            if used > limit:
                cached.cache_clear()
                used = added
            return result

        return cast(F, cached)

    return decorate
