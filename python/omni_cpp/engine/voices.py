"""Voices that callers bring as recordings."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from omni_cpp import cloning
from omni_cpp._native import runtime
from omni_cpp.engine.caches import LruCache
from omni_cpp.engine.client import Client
from omni_cpp.engine.scopes import Scope, digest
from omni_cpp.errors import Error
from omni_cpp.media import Audio
from omni_cpp.model import Model
from omni_cpp.voice import Voice

MAX_CLONES = 16
CHECK_SECONDS = 0.05  # between two looks at whether one who waits to clone has been cancelled


@dataclass(frozen=True)
class VoiceRecording:
    """A `voice` that an engine clones, and caches as it does a prefix.

    The speech sounds like `spoken`. The decoder's prompt holds `shown`: a recording, a voice's
    clip, or with None the clip of the model's own voice.
    """

    spoken: Audio
    shown: Audio | Voice | None


class _ScopedVoice(Voice):
    """The runtime keeps the voices that it has prepared. It reuses this one only in its scope."""

    def __init__(self, cloned: Voice, clip: Audio | None, scope: Scope) -> None:
        super().__init__(cloned.tokens, cloned.mel, cloned.embedding, clip)
        self._scope = scope

    def _prompt(self) -> runtime.VoicePrompt:
        prompt = super()._prompt()
        prompt.cache_scope = int.from_bytes(self._scope[:8], "little")
        return prompt


class VoiceCache:
    def __init__(self, model: Model) -> None:
        self.clones: LruCache[Voice] = LruCache(MAX_CLONES)
        self._model = model
        self._cloning = threading.Lock()  # which the executor cannot pause, so one at a time

    def find(
        self, voice: Voice | VoiceRecording | None, speaks: bool, scope: Scope, client: Client
    ) -> Voice | None:
        """This may take seconds, so it is for a thread."""
        if not isinstance(voice, VoiceRecording):
            return voice
        if isinstance(voice.shown, Audio):
            clip: Audio | None = Audio(cloning._usable_part(voice.shown))
        else:
            clip = voice.shown.audio if voice.shown else self._model._default_voice.clip
        if not speaks:
            return Voice([], [], np.zeros(cloning._EMBEDDING_SIZE), clip)
        key = digest(scope, voice.spoken)
        with self._turn(client):
            cloned = self.clones.get(key) or self._model.clone_voice(voice.spoken)
            self.clones.put(key, cloned)
        return _ScopedVoice(cloned, clip, scope)

    @contextmanager
    def _turn(self, client: Client) -> Iterator[None]:
        """Holds the lock on cloning, unless the client is cancelled before it has it."""
        is_held = False
        try:
            while not (is_held or client.is_cancelled):
                is_held = self._cloning.acquire(timeout=CHECK_SECONDS)
            if client.is_cancelled:
                raise Error("the request was cancelled before its voice was cloned")
            yield
        finally:
            if is_held:
                self._cloning.release()
