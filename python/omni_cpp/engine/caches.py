"""Bounded caches, safe from any thread. scopes.py says who may share their entries."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Entries whose sizes add up to at most `limit`. The least recently used leave first."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._size = 0
        self._entries: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: bytes) -> T | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._size -= size
            return value

    def put(self, key: bytes, value: T, size: int = 1) -> None:
        with self._lock:
            self.pop(key)
            self._entries[key] = value, size
            self._size += size
            while self._size > self._limit:
                self.pop(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size = 0
