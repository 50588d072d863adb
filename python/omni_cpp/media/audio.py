"""Sound, as float32 mono at 16 kHz."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.pcm import NO_SAMPLES, RATE, Resampler, Samples, to_mono, with_length
from omni_cpp.media.recording import Recording
from omni_cpp.media.sound_track import decode_sound
from omni_cpp.media.source import Encoded, Source, reporting


class Audio:
    """Sound from a path, a file's bytes or an array.

    `rate` is an array's sample rate, 16 kHz if not given; a file states its own. `samples` is
    float32 mono at 16 kHz.
    """

    samples: Samples

    def __init__(self, x: Encoded | NDArray[Any], rate: float | None = None) -> None:
        if isinstance(x, np.ndarray):
            with reporting("sound array"):
                self.samples = _from_array(x, RATE if rate is None else rate)
        else:
            source = Source(x, limits.MAX_RECORDING_BYTES)
            with reporting(source.name), Recording(source) as recording:
                self.samples = _join(decode_sound(recording))

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.samples) / RATE

    def seconds(self) -> Iterator[tuple[Audio]]:
        """Yields `(audio,)` for each second, the last one extended with zeros."""
        for start in range(0, len(self.samples), RATE):
            yield (Audio(with_length(self.samples[start : start + RATE], RATE)),)

    def __repr__(self) -> str:
        return f"<Audio {self.duration:.2f} s>"


def _join(blocks: Iterable[Samples]) -> Samples:
    # Grown in place, where np.concatenate would hold a long recording twice.
    joined = bytearray()
    for block in blocks:
        joined += block.data
    return np.frombuffer(joined, np.float32)


def _from_array(array: NDArray[Any], rate: float) -> Samples:
    if not isinstance(rate, float | int | np.number):
        raise MediaError(f"rate must be a number, not {rate!r}")
    limits.check_rate(rate)
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > limits.MAX_CHANNELS):
        raise MediaError(
            f"its shape is {array.shape}; pass [samples], "
            f"or [samples, channels] with at most {limits.MAX_CHANNELS} channels"
        )
    if array.size == 0:
        return NO_SAMPLES
    channels = np.atleast_2d(array)
    if channels.shape[0] > channels.shape[1]:
        channels = channels.T
    limits.check_duration(channels.shape[1] / rate)
    if channels.dtype == np.int64:  # what numpy makes of Python's integers, whatever their range
        if channels.min() < -32768 or channels.max() > 32767:
            raise MediaError("its int64 samples exceed 16 bits; pass int32, or floats from -1 to 1")
        channels = channels.astype(np.int16)
    samples = to_mono(channels)
    return samples if rate == RATE else _join(_resample(samples, round(rate)))


def _resample(samples: Samples, rate: int) -> Iterator[Samples]:
    resampler = Resampler(rate)
    for start in range(0, len(samples), rate):
        yield resampler.push(samples[start : start + rate])
    yield resampler.finish()
