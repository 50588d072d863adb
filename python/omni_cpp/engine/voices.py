"""Voices that callers bring as recordings."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np

from omni_cpp import cloning
from omni_cpp._native import runtime
from omni_cpp.engine.caches import LruCache
from omni_cpp.engine.scopes import Scope, digest
from omni_cpp.media import Audio
from omni_cpp.model import Model
from omni_cpp.voice import Voice

MAX_CLONES = 16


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
        self, voice: Voice | VoiceRecording | None, speaks: bool, scope: Scope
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
        with self._cloning:
            cloned = self.clones.get(key) or self._model.clone_voice(voice.spoken)
            self.clones.put(key, cloned)
        return _ScopedVoice(cloned, clip, scope)
