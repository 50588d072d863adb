"""The sessions of finished replies, whose caches may serve a follow-up."""

from __future__ import annotations

import threading
from bisect import bisect_left
from dataclasses import dataclass

from omni_cpp.session import Session


@dataclass(eq=False)
class _Kept:
    session: Session
    signature: str  # of the prompt and its reply
    prompt_length: int


def _shared_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda end: not other.startswith(one[: end + 1]))


class KeptChats:
    """Signatures only choose a session. It finds for itself which of its rows still hold."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []  # the oldest first
        self._lock = threading.Lock()

    def put(self, session: Session, prompt: str, reply: str) -> None:
        with self._lock:
            self._kept.append(_Kept(session, prompt + reply, len(prompt)))

    def take(self, signature: str, room: int) -> Session | None:
        """While there is `room` for one more, a chat that shares little is left to its owner."""
        with self._lock:
            shared = {kept: _shared_length(kept.signature, signature) for kept in self._kept}
            close = [kept for kept in self._kept if 2 * shared[kept] > kept.prompt_length]
            if not close and (len(self._kept) <= room or not self._kept):
                return None
            chosen = max(close, key=shared.__getitem__) if close else self._kept[0]
            self._kept.remove(chosen)
            return chosen.session

    def trim(self, room: int) -> None:
        with self._lock:
            surplus = max(0, len(self._kept) - room)
            dropped, self._kept = self._kept[:surplus], self._kept[surplus:]
        for kept in dropped:
            kept.session.close()
