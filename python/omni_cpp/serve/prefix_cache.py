"""The sessions of finished replies, whose caches may serve a follow-up."""

from __future__ import annotations

import threading
from bisect import bisect_left
from dataclasses import dataclass

from omni_cpp.engine.scopes import Scope
from omni_cpp.session import Session


@dataclass(eq=False)
class _Kept:
    session: Session
    scope: Scope | None  # None if no request can follow it up, so that only its memory is of use
    signature: str  # of the prompt and its reply
    prompt_length: int


def _shared_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda end: not other.startswith(one[: end + 1]))


class PrefixCache:
    """Signatures only choose a session. It finds for itself which of its tokens still hold."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []  # the first to go comes first
        self._lock = threading.Lock()

    def put(self, session: Session, scope: Scope | None, prompt: str, reply: str) -> None:
        with self._lock:
            place = len(self._kept) if scope else 0
            self._kept.insert(place, _Kept(session, scope, prompt + reply, len(prompt)))

    def take(self, scope: Scope | None, signature: str, room: int) -> Session | None:
        """While there is `room` for one more, a chat that shares little is left to its owner.

        A session from another scope comes emptied.
        """
        with self._lock:
            own = [kept for kept in self._kept if scope and kept.scope == scope]
            shared = {kept: _shared_length(kept.signature, signature) for kept in own}
            if close := [kept for kept in own if 2 * shared[kept] > kept.prompt_length]:
                chosen = max(close, key=shared.__getitem__)
            elif self._kept and (len(self._kept) > room or self._kept[0].scope is None):
                chosen = self._kept[0]
            else:
                return None
            self._kept.remove(chosen)
        if chosen not in own:
            chosen.session.reset()
        return chosen.session

    def trim(self, room: int) -> None:
        with self._lock:
            surplus = max(0, len(self._kept) - room)
            dropped, self._kept = self._kept[:surplus], self._kept[surplus:]
        for kept in dropped:
            kept.session.close()
