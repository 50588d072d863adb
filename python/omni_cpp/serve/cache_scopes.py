"""Which requests may share cached work: prefixes, encoded media and cloned voices.

A hit shows in `cached_tokens` and in the time taken, so a cache that all clients share would let
one of them test guesses at another's prompt. Every cache is therefore keyed by a scope as well.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from omni_cpp.engine.scopes import Scope, scope_of
from omni_cpp.options import utf8
from omni_cpp.serve.request import Media, Request

MAX_CONVERSATIONS = 4096  # without a key, whose scopes wait for a follow-up


@dataclass(frozen=True)
class Fingerprint:
    """Digests of a conversation, which cover all that its prompt and its voice are made from."""

    whole: bytes
    answered: bytes | None  # up to the assistant's last message, if there is one

    @classmethod
    def of(cls, request: Request) -> Fingerprint:
        """This reads all the media, so it is for a thread."""
        voice = request.voice
        voice_parts = (voice.name, voice.shown, voice.spoken) if request.speak else ()
        whole = _digest(request.system, request.max_slices, request.omni_mode, *voice_parts)
        answered = None
        for role, parts in request.messages:
            whole = _extend(whole, role, parts)
            if role == "assistant":
                answered = whole
        return cls(whole, answered)


class Conversations:
    """Passes a scope from a reply to the request that continues it whole. For the event loop only.

    So a scope without a key holds only what its present request has sent again itself.
    """

    def __init__(self) -> None:
        self._scopes: OrderedDict[bytes, Scope] = OrderedDict()

    def claim(self, fingerprint: Fingerprint) -> Scope:
        """A scope is handed out once: a second branch must not see what the first one added."""
        inherited = self._scopes.pop(fingerprint.answered, None) if fingerprint.answered else None
        return inherited or scope_of(None)

    def leave(self, fingerprint: Fingerprint, answer: str, scope: Scope) -> None:
        if not answer:  # which anyone could guess
            return
        # An equal conversation is replaced, so a second claim cannot tell that there were two.
        self._scopes[_extend(fingerprint.whole, "assistant", [answer])] = scope
        if len(self._scopes) > MAX_CONVERSATIONS:
            self._scopes.popitem(last=False)


def _extend(earlier: bytes, role: str, parts: Sequence[str | Media]) -> bytes:
    return _digest(earlier, role, *parts)


def _digest(*values: str | bytes | int | Media | None) -> bytes:
    """Each value goes in with its type and its length, so no two lists read the same."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Media):
            data = _digest(value.kind, value.data, value.max_slices, value.stack_frames)
        else:
            data = value if isinstance(value, bytes) else utf8(str(value))
        digest.update(f"{type(value).__name__} {len(data)} ".encode())
        digest.update(data)
    return digest.digest()
