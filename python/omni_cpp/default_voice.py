"""The voice of a session that names none."""

from __future__ import annotations

import logging
from functools import cached_property
from pathlib import Path

from omni_cpp import hub
from omni_cpp._native import runtime
from omni_cpp.errors import ModelError
from omni_cpp.media import Audio
from omni_cpp.sources import Location

CHECKPOINT = "openbmb/MiniCPM-o-4_5"
CLIP = "assets/HT_ref_audio.wav"
OFFICIAL_VOCABULARY_SIZE = 151_748

_log = logging.getLogger("omni_cpp")


class DefaultVoice:
    """Its two halves are found when first needed, and a missing one is reported once."""

    def __init__(self, model: runtime.Model, location: Location) -> None:
        self._model = model
        self._location = location

    @cached_property
    def clip(self) -> Audio | None:
        """For the decoder's system prompt."""
        try:
            path = self.asset(CLIP) if self._model.has_audio else None
        except ModelError as error:
            _log.warning(
                "going on without the default voice's clip (%s); to have it, put it at %s",
                error,
                self._location.folder / CLIP,
            )
            return None
        return Audio(path) if path else None

    @cached_property
    def prompt(self) -> runtime.VoicePrompt | None:
        """For the vocoder. None stands for the model's prompt cache, or else an empty voice."""
        if not (self._model.has_prompt_cache or self._location.is_synthetic):
            _log.warning(
                "speaking in an empty voice, since the model has no "
                "token2wav-gguf/prompt_cache.gguf; add that file, or give a voice"
            )
        return None

    def asset(self, name: str) -> Path | None:
        """A file of the makers' checkpoint: beside the model, or fetched for the official one."""
        if (local := self._location.folder / name).is_file():
            return local
        if not self._is_official:
            return None
        path = hub.fetch(CHECKPOINT, lambda names: [name] if name in names else []) / name
        if not path.is_file():
            raise ModelError(f"{CHECKPOINT}: {name} cannot be fetched; check the connection")
        return path

    @property
    def _is_official(self) -> bool:
        if self._location.is_synthetic or not self._location.decoder:
            return False
        return len(self._model.tokenizer) == OFFICIAL_VOCABULARY_SIZE
