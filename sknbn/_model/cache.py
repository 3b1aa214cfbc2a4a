"""A thread-safe cache for objects that a model's next call is likely to reuse."""

import math
from collections.abc import Hashable
from threading import Lock
from typing import Any


class LRUCache:
    """A least-recently-used cache whose entries' weights sum to at most `capacity`.

    `take` removes the value, so two threads never hold the same one. A copied or
    unpickled cache is empty.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._total_weight = capacity, 0
        self._entries: dict[Hashable, tuple[Any, int]] = {}
        self._lock = Lock()

    def take(self, key: Hashable) -> Any:
        """Remove and return the value for `key`, or return None if there is none."""
        with self._lock:
            return self._remove_entry(key)

    def put(
        self,
        key: Hashable,
        value: object,
        weight: int = 1,
        max_weight: float = math.inf,
    ) -> None:
        """Store `value`; evict the oldest entries beyond `capacity` or `max_weight`."""
        with self._lock:
            self._remove_entry(key)
            self._entries[key] = value, weight
            self._total_weight += weight
            while self._total_weight > min(self._capacity, max_weight):
                self._remove_entry(next(iter(self._entries)))

    def _remove_entry(self, key: Hashable) -> Any:
        value, weight = self._entries.pop(key, (None, 0))
        self._total_weight -= weight
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return LRUCache, (self._capacity,)
