"""The voice of a session that names none."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from omni_cpp import cloning
from omni_cpp._native import runtime
from omni_cpp.errors import Error, ModelError
from omni_cpp.media import Audio
from omni_cpp.models.layout import CLIP, OFFICIAL_VOCABULARY_SIZE, PROMPT_CACHE
from omni_cpp.models.repositories import cached_asset, fetch_asset
from omni_cpp.models.sources import Location
from omni_cpp.voice import Voice

_log = logging.getLogger("omni_cpp")


def _require_cached(name: str) -> Path:
    if path := cached_asset(name):
        return path
    raise ModelError(f"{name} has not been fetched; run `omni-cpp models pull MODEL` once")


class DefaultVoice:
    """Its two halves are found on disk when first needed, and a missing one is reported once."""

    def __init__(self, model: runtime.Model, location: Location) -> None:
        self._model = model
        self._location = location

    @cached_property
    def clip(self) -> Audio | None:
        """For the decoder's system prompt."""
        return self._recording if self._model.has_audio else None

    @cached_property
    def prompt(self) -> runtime.VoicePrompt | None:
        """For the vocoder. None stands for the model's prompt cache, or else an empty voice."""
        if self._model.has_prompt_cache or not self._model.has_speech:
            return None
        try:
            if self._recording is None:
                raise ModelError(f"there is no {CLIP} to clone; add either file")
            return cloning.clone(self._recording, self._stored_asset)._prompt()
        except Error as error:
            if not self._location.is_synthetic:
                _log.warning(
                    "speaking in an empty voice: the model has no %s, and %s, or give a voice",
                    PROMPT_CACHE,
                    error,
                )
            return None

    def clone(self, audio: Audio) -> Voice:
        """The voice of any recording, through this model's ONNX files."""
        return cloning.clone(audio, lambda name: self._asset(name, fetch_asset))

    def _asset(self, name: str, find_official: Callable[[str], Path]) -> Path | None:
        """A file of OpenBMB's checkpoint: beside the model, or else theirs if the model is."""
        if (local := self._location.folder / name).is_file():
            return local
        return find_official(name) if self._is_official else None

    def _stored_asset(self, name: str) -> Path | None:
        return self._asset(name, _require_cached)

    @cached_property
    def _recording(self) -> Audio | None:
        try:
            path = self._stored_asset(CLIP)
            return Audio(path) if path else None
        except Error as error:
            _log.warning(
                "going on without the default voice's clip: %s, or put it at %s",
                error,
                self._location.folder / CLIP,
            )
            return None

    @property
    def _is_official(self) -> bool:
        if self._location.is_synthetic:
            return False
        if not self._location.decoder:  # only the published set comes with a prompt cache
            return self._model.has_prompt_cache
        return len(self._model.tokenizer) == OFFICIAL_VOCABULARY_SIZE
