"""The frames of a recording, picked by timestamp."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.image import Image
from omni_cpp.media.recording import Recording, length_seconds, packet_time, to_seconds

if TYPE_CHECKING:
    import av

    from omni_cpp.media.recording import Packet

# A wanted frame further ahead than this is reached from its key frame, skipping what lies between.
SKIP_SECONDS = 2
MAX_HELD_PACKETS = 1000


class PictureTrack:
    """Moves forward through the main picture track, holding two frames at a time."""

    def __init__(self, recording: Recording, track: av.VideoStream) -> None:
        self._track = track
        self._origin = recording.origin
        # Matroska and FLV round timestamps to milliseconds; elsewhere only floats round.
        self._rounding = 5e-4 if track.time_base == Fraction(1, 1000) else 1e-6
        self._wanted = 0.0
        self._end = 0.0  # of the newest decoded frame
        self._frames = self._decode(recording.packets(track))
        limits.check_pixels(track.width, track.height, limits.MAX_FRAME_PIXELS)
        track.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
        first = next(self._frames, None)
        if first is None:
            raise MediaError("its picture track is cut off or has no frames; get a whole copy")
        self._shown = first[1]
        self._next = next(self._frames, None)
        self._axes = _display_axes(self._shown)

    def lasts_past(self, time: float) -> bool:
        self._advance(time)
        return self._next is not None or time + self._rounding < self._end

    @property
    def end(self) -> float:
        """When the track ends, once `lasts_past` has been false."""
        return self._end

    def at(self, time: float) -> Image:
        """The frame on screen at `time`; the first before it starts, the last after it ends."""
        self._advance(time)
        frame = self._shown
        width = max(1, round(frame.width * (self._track.sample_aspect_ratio or 1)))
        limits.check_pixels(width, frame.height, limits.MAX_FRAME_PIXELS)
        has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        pixels = frame.to_ndarray(width=width, format="rgba" if has_alpha else "rgb24")
        swap, row_step, column_step = self._axes
        return Image((pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step])

    def _advance(self, time: float) -> None:
        self._wanted = time + self._rounding
        while self._next is not None and self._next[0] <= self._wanted:
            self._shown = self._next[1]
            self._next = next(self._frames, None)

    def _decode(self, packets: Iterator[Packet]) -> Iterator[tuple[float, av.VideoFrame]]:
        track = self._track
        previous = -np.inf
        for packet in self._needed(packets):
            for frame in track.decode(packet):
                time = self._end
                if frame.pts is not None:
                    time = to_seconds(frame.pts, track) - self._origin
                if time < previous - SKIP_SECONDS:
                    raise MediaError(
                        f"its timestamps jump back at {previous:.1f} s; encode it anew"
                    )
                limits.check_duration(time)
                previous = time
                self._end = max(self._end, time + length_seconds(frame.duration, track))
                yield time, frame

    def _needed(self, packets: Iterator[Packet]) -> Iterator[Packet | None]:
        """`packets` without those that no wanted frame depends on, then None to drain.

        Unlike seeking, this needs no index and lands exactly.
        """
        held: list[Packet] = []
        held_since = 0.0
        for packet in packets:
            timestamp = packet_time(packet)
            time = np.inf if timestamp is None else timestamp - self._origin
            if not held:
                held_since = time
            elif packet.is_keyframe and held_since + SKIP_SECONDS < time <= self._wanted:
                held, held_since = [], time
                self._track.codec_context.flush_buffers()
            held.append(packet)
            if time > self._wanted or len(held) == MAX_HELD_PACKETS:
                yield from held
                held = []
        yield from held
        yield None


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
