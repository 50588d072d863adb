"""Writing sound."""

import os
import secrets
import wave
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.pcm import to_mono
from omni_cpp.media.source import printable, reporting

MAX_WAV_SAMPLES = (2**32 - 44) // 2


def write_wav(path: str | os.PathLike[str], samples: ArrayLike, rate: int = 24_000) -> None:
    """Writes samples from -1 to 1 as mono 16-bit PCM. The file appears whole or not at all."""
    name = printable(os.fsdecode(path))
    with reporting(name):
        limits.check_rate(rate)
        array = np.asarray(samples)
        if array.ndim != 1 or len(array) > MAX_WAV_SAMPLES:
            raise MediaError(f"a mono WAV file cannot hold samples of shape {array.shape}")
        levels = np.rint(to_mono(array[None]).clip(-1, 32767 / 32768) * 32768).astype(np.int16)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device is not replaced
            _write(Path(path), levels.tobytes(), rate)
        else:
            _replace(Path(os.path.realpath(path)), levels.tobytes(), rate)
    except OSError as error:
        raise MediaError(f"{name}: cannot write it ({error.strerror}); try another path") from None


def _replace(path: Path, data: bytes, rate: int) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        _write(partial, data, rate)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write(path: Path, data: bytes, rate: int) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(data)
