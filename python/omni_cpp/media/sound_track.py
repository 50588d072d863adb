"""The sound of a recording, decoded as it is needed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.pcm import NO_SAMPLES, RATE, Resampler, Samples, frame_to_mono, with_length
from omni_cpp.media.recording import Recording, to_seconds

if TYPE_CHECKING:
    import av

# Sound may stray this far from its timestamps, which containers round, before it is moved.
DRIFT_SECONDS = 0.04


def _frames(recording: Recording, track: av.AudioStream) -> Iterator[av.AudioFrame]:
    import av

    for packet in recording.packets(track):
        try:
            yield from track.decode(packet)
        except av.InvalidDataError:
            if recording.format_name != "mp3":  # there, tags between frames are everyday
                raise
    yield from track.decode(None)


def decode_sound(recording: Recording, origin: float | None = None) -> Iterator[Samples]:
    """Yields the main sound track in blocks, mono at 16 kHz.

    With `origin`, sound follows its timestamps from there: gaps are silent and overlaps dropped.
    """
    track = recording.sound
    if track is None:
        raise MediaError("it has no sound track")
    resampler = Resampler(RATE)
    position = 0.0
    for frame in _frames(recording, track):
        rate = frame.sample_rate
        if rate != resampler.rate:
            yield resampler.finish()
            resampler = Resampler(rate)
        samples = frame_to_mono(frame)

        gap = 0
        if origin is not None and frame.pts is not None:
            late = to_seconds(frame.pts, track) - origin - position
            if position == 0 or abs(late) > DRIFT_SECONDS:
                gap = max(round(late * rate), -len(samples))
        position += (gap + len(samples)) / rate
        limits.check_duration(position)
        for start in range(0, gap, rate):
            yield resampler.push(np.zeros(min(rate, gap - start), np.float32))
        yield resampler.push(samples[max(-gap, 0) :])
    yield resampler.finish()


class SoundTrack:
    """Hands out consecutive spans of a stream of blocks."""

    def __init__(self, blocks: Iterator[Samples]) -> None:
        self._blocks = blocks
        self._held = NO_SAMPLES

    def has(self, count: int) -> bool:
        """Whether at least `count` samples are left."""
        blocks, total = [self._held], len(self._held)
        while total < count and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            total += len(block)
        self._held = np.concatenate(blocks)
        return total >= count

    def read(self, count: int) -> Samples:
        """The next `count` samples, with zeros past the end."""
        self.has(count)
        span, self._held = self._held[:count], self._held[count:]
        return with_length(span, count)
