"""The frames of a recording, picked by timestamp."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from omni_cpp.errors import MediaError
from omni_cpp.media import hdr, limits
from omni_cpp.media.image import Image
from omni_cpp.media.pixels import frame_to_array
from omni_cpp.media.recording import Recording
from omni_cpp.media.timeline import to_seconds, usual_seconds

if TYPE_CHECKING:
    import av

    from omni_cpp.media.recording import TimedPacket

# A wanted frame further ahead than this is reached from its key frame, skipping what lies between.
SKIP_SECONDS = 2
MAX_HELD_PACKETS = 1000


class PictureTrack:
    """Moves forward through the main picture track, holding two frames at a time."""

    def __init__(self, recording: Recording, track: av.VideoStream) -> None:
        self._track = track
        self._length = recording.selection.length
        # Matroska and FLV round timestamps to milliseconds; elsewhere only floats round.
        self._rounding = 5e-4 if track.time_base == Fraction(1, 1000) else 1e-6
        self._wanted = 0.0
        self._end = -float(recording.selection.start)  # of the newest decoded frame
        self._frames = self._decode(recording)
        if track.codec_context:
            limits.check_pixels(track.width, track.height, limits.MAX_FRAME_PIXELS)
            track.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
        first = next(self._frames, None)
        if first is None:
            raise MediaError("its picture track is cut off or has no frames; get a whole copy")
        self._shown = first[1]
        self._next = next(self._frames, None)
        self._axes = _display_axes(self._shown)

    def lasts_past(self, time: float) -> bool:
        if time + 1e-6 >= self._length:
            return False
        self._advance(time)
        return self._next is not None or time + self._rounding < self._end

    @property
    def end(self) -> float:
        """When the track ends, once `lasts_past` has been false."""
        return self._length if self._next else min(self._end, self._length)

    def at(self, time: float) -> Image:
        """The frame on screen at `time`; the first before it starts, the last after it ends."""
        self._advance(time)
        frame = self._shown
        width = max(1, round(frame.width * (self._track.sample_aspect_ratio or 1)))
        limits.check_pixels(width, frame.height, limits.MAX_FRAME_PIXELS)
        colours = self._track.codec_context.color_trc, self._track.codec_context.color_primaries
        pixels: NDArray[Any]
        if frame.format.has_palette or any(c.is_alpha for c in frame.format.components):
            pixels = frame_to_array(frame, "rgba", width)
        elif hdr.needs_mapping(*colours):
            signal = frame_to_array(frame, "rgb48le", width).view(np.uint16)
            pixels = hdr.to_srgb(signal, *colours)
        else:
            pixels = frame_to_array(frame, "rgb24", width)
        swap, row_step, column_step = self._axes
        return Image((pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step])

    def _advance(self, time: float) -> None:
        self._wanted = time + self._rounding
        while self._next is not None and self._next[0] <= self._wanted:
            self._shown = self._next[1]
            self._next = next(self._frames, None)

    def _decode(self, recording: Recording) -> Iterator[tuple[float, av.VideoFrame]]:
        track = self._track
        for frame in recording.decode(track, self._needed(recording.packets(track))):
            time = self._end
            if frame.pts is not None:
                time = to_seconds(frame.pts, track) - recording.origin
            limits.check_duration(min(time, self._length))
            length = to_seconds(frame.duration, track) or usual_seconds(track)
            self._end = max(self._end, time + length)
            yield time, frame

    def _needed(self, packets: Iterator[TimedPacket]) -> Iterator[TimedPacket]:
        """`packets` without those that no wanted frame depends on.

        Unlike seeking, this needs no index and lands exactly.
        """
        held: list[TimedPacket] = []
        for time, packet in packets:
            # Frames without timestamps are timed by counting them, so none can be left out.
            is_ahead = time > self._wanted or (packet.pts is None and packet.dts is None)
            if held and packet.is_keyframe and not is_ahead and held[0][0] + SKIP_SECONDS < time:
                held = []
                self._track.codec_context.flush_buffers()
            held.append((time, packet))
            if is_ahead or len(held) == MAX_HELD_PACKETS:
                yield from held
                held = []
        yield from held


def _display_axes(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows and columns, and then the direction of each, to stand upright."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # Stored (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swap = abs(b) > abs(a)
    down, right = (b, c) if swap else (d, a)
    return swap, -1 if down < 0 else 1, -1 if right < 0 else 1
