"""From a recording to a voice, through OpenBMB's two ONNX graphs."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_cpp._native import media
from omni_cpp.errors import Error, MediaError, ModelError
from omni_cpp.media import Audio
from omni_cpp.media.pcm import RATE, Samples
from omni_cpp.models.layout import SPEAKER_ENCODER, SPEECH_TOKENIZER
from omni_cpp.voice import Voice

MIN_SECONDS = 1
MAX_SECONDS = 17  # OpenBMB has a clip of 16.84 s, and their code cannot stream with more

_EMBEDDING_SIZE = 192
_SILENCE = 1e-3  # from peak to peak
_LEAD_SAMPLES = RATE // 4  # kept before the first sound of a clip that is trimmed

_log = logging.getLogger("omni_cpp")


def clone(audio: Audio, find_asset: Callable[[str], Path | None]) -> Voice:
    """`find_asset` gives the file that has a name in OpenBMB's checkpoint, or None."""
    samples = _usable_part(audio)
    engine = _import_onnxruntime()  # before any download
    tokenizer, encoder = (_find(name, find_asset) for name in (SPEECH_TOKENIZER, SPEAKER_ENCODER))

    features = media.speech_tokenizer_mel(samples)
    tokens = _run(engine, tokenizer, features.T[None], np.array([len(features)], np.int32))
    if tokens.dtype.kind != "i" or not 0 < tokens.size <= len(features):
        raise _damaged(tokenizer, "it gives no speech tokens")
    embedding = _run(engine, encoder, media.speaker_fbank(samples)[None])
    if embedding.size != _EMBEDDING_SIZE or not np.isfinite(embedding).all():
        raise _damaged(encoder, f"it gives no embedding of {_EMBEDDING_SIZE} finite values")
    mel = media.prompt_mel(media.resample(samples, RATE, media.PROMPT_RATE), 2 * tokens.size)
    return Voice(tokens, mel, embedding, Audio(samples))


def _usable_part(audio: Audio) -> Samples:
    samples, most = audio.samples, MAX_SECONDS * RATE
    if audio.duration < MIN_SECONDS:
        raise MediaError(
            f"a recording of {len(samples) * 100 // RATE / 100} s is too short for a voice; "
            f"give {MIN_SECONDS} to {MAX_SECONDS} s of speech"
        )
    if (swing := np.ptp(samples)) < _SILENCE:
        raise MediaError("the recording is silent; check the microphone, and give one with speech")
    if len(samples) <= most:
        return samples
    onset = int(np.argmax(np.abs(samples - samples[0]) > swing / 20))
    start = min(max(onset - _LEAD_SAMPLES, 0), len(samples) - most)
    _log.warning(
        "the recording lasts %.1f s, so the voice is made from the %d s that start at %.1f s",
        audio.duration,
        MAX_SECONDS,
        start / RATE,
    )
    return samples[start : start + most]


def _import_onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        raise Error("cloning a voice needs onnxruntime; pip install 'omni-cpp[voice]'") from None


def _find(name: str, find_asset: Callable[[str], Path | None]) -> Path:
    if (path := find_asset(name)) is None:
        raise ModelError(
            f"cloning a voice needs {name}; copy it from the checkpoint into the model's folder"
        )
    return path


def _run(engine: Any, path: Path, *inputs: NDArray[Any]) -> NDArray[Any]:
    """The graph's first output. Inputs go by position, since exports differ in their names."""
    options = engine.SessionOptions()
    options.log_severity_level = 4  # a failure is raised, and need not be printed as well
    try:
        graph = engine.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        names = [each.name for each in graph.get_inputs()]
        if len(names) != len(inputs):
            raise ValueError(f"expected {len(inputs)} inputs, found {len(names)}")
        arrays = map(np.ascontiguousarray, inputs)
        return np.asarray(graph.run(None, dict(zip(names, arrays, strict=True)))[0])
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's exceptions have no common base
        cause = " ".join(str(error).replace(str(path), path.name).split())
        raise _damaged(path, f"onnxruntime cannot run it ({cause:.160})") from None


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path}: {cause}; download the file again")
