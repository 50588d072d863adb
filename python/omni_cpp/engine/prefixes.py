"""The prefix cache: KV caches of earlier replies, whose shared start a request copies."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_cpp._native import runtime
from omni_cpp.engine.scopes import Scope

MIN_SHARED_TOKENS = 64  # that are worth waiting for while another request computes them

Keys = NDArray[np.int64]  # of a prompt's tokens. Equal starts mean equal KV


@dataclass(eq=False)
class _Entry:
    scope: Scope
    prefix: runtime.Prefix
    prompt: Keys


@dataclass(eq=False)
class Interest:
    """A request under way. Those that arrive together compute their shared start at most twice.

    The first knows of no other, and simply runs. The second leads: it puts its prompt into the
    cache before it replies, and then resolves `published`. The rest have that as `awaited`.
    """

    scope: Scope
    prompt: Keys
    published: Future[None] | None = None
    awaited: Future[None] | None = None

    def publish(self) -> None:
        if self.published and not self.published.done():
            self.published.set_result(None)


class PrefixCache:
    """Holds up to `count` prefixes, in memory that no slot needs. Safe from any thread."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._entries: list[_Entry] = []  # the least recently used comes first
        self._interests: list[Interest] = []
        self._lock = threading.RLock()

    @property
    def sizes(self) -> list[int]:
        """The bytes of each prefix."""
        with self._lock:
            return [entry.prefix.bytes for entry in self._entries]

    def find(self, scope: Scope | None, prompt: Keys) -> tuple[runtime.Prefix | None, int]:
        """The prefix that shares the longest start with `prompt`, and that length."""
        with self._lock:
            shared = {e: e.prefix.shared_length(prompt) for e in self._entries if e.scope == scope}
            if not any(shared.values()):
                return None, 0
            best = max(reversed(shared), key=shared.__getitem__)
            self._entries.remove(best)
            self._entries.append(best)
            return best.prefix, shared[best]

    def put(self, scope: Scope, prefix: runtime.Prefix, prompt: Keys, is_only: bool) -> None:
        """Drops those of the scope whose prompts this one holds, or all if it `is_only`."""

        def is_replaced(old: _Entry) -> bool:
            is_held = prefix.shared_length(old.prompt) == len(old.prompt)
            return old.scope == scope and (is_only or is_held)

        with self._lock:
            self._entries = [old for old in self._entries if not is_replaced(old)]
            self._entries.append(_Entry(scope, prefix, prompt))

    def trim(self, room: int) -> None:
        """Down to the count, and to `room` bytes."""
        with self._lock:
            while len(self._entries) > self._count or sum(self.sizes) > max(0, room):
                del self._entries[0]

    @contextmanager
    def interest(self, scope: Scope, prompt: Keys) -> Iterator[Interest]:
        mine = Interest(scope, prompt)
        with self._lock:
            least = self.find(scope, prompt)[1] + MIN_SHARED_TOKENS
            peers = [
                other
                for other in self._interests
                if other.scope == scope and _share(other.prompt, prompt, least) and self._count
            ]
            leaders = (peer.published for peer in peers if peer.published)
            mine.awaited = next((each for each in leaders if not each.done()), None)
            if peers and not mine.awaited:
                mine.published = Future()
                mine.published.set_running_or_notify_cancel()  # so that no waiter can cancel it
            self._interests.append(mine)
        try:
            yield mine
        finally:
            mine.publish()
            with self._lock:
                self._interests.remove(mine)


def _share(one: Keys, other: Keys, length: int) -> bool:
    return len(one) >= length and np.array_equal(one[:length], other[:length])
