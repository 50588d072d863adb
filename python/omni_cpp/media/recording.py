"""A sound or video file, opened with av so that it can reach nothing but its own bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.source import Source

if TYPE_CHECKING:
    import av
    from av.container import InputContainer
    from av.stream import Stream

    Packet = av.Packet[Any]

Track = TypeVar("Track", bound="Stream")

# Codecs pad sound at both ends, so tracks and headers disagree by up to this.
SLACK_SECONDS = 0.25
# A program that writes WAV to a pipe states a size of about 2 GiB or more for "unknown".
UNKNOWN_WAV_BYTES = 0x7F00_0000
# FFmpeg fits a duration to the file's size, or guesses one from it, which hides that a file is cut
# off. Told of these sizes instead (or, for other formats, of none), it repeats the header.
PRETENDED_SIZES = {"wav": 1 << 40, "mp3": 0}


class _Reader:
    """A file without its name, so that the format is told by content and never by extension."""

    def __init__(self, file: BinaryIO, size: int | None) -> None:
        self._file = file
        self._size = size
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int) -> int:
        if self._size is not None and whence == os.SEEK_END:
            return self._size
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1


def _open(file: BinaryIO, size: int | None = None) -> InputContainer:
    import av

    # With no protocol allowed, a playlist or a reference can open neither a file nor a URL.
    return av.open(
        _Reader(file, size),
        "r",
        container_options={"protocol_whitelist": "none"},
        options={"max_pixels": str(limits.MAX_FRAME_PIXELS)},
        metadata_errors="replace",
    )


def _stated_duration(source: Source, format_name: str) -> float | None:
    """The length that the file's header promises, if it does."""
    import av

    try:
        with source.open() as file, _open(file, PRETENDED_SIZES.get(format_name, -1)) as container:
            if not container.duration:
                return None
            seconds = container.duration / 1e6
            if format_name == "wav":
                stated_bytes = seconds * (container.streams.audio[0].bit_rate or 0) / 8
                return seconds if 0 < stated_bytes < UNKNOWN_WAV_BYTES else None
            return seconds
    except av.FFmpegError:
        return None


def _main_track(tracks: Sequence[Track]) -> Track | None:
    from av.stream import Disposition

    def preference(track: Track) -> tuple[bool, bool]:
        return track.codec_context is not None, bool(track.disposition & Disposition.default)

    without_covers = [track for track in tracks if not track.disposition & Disposition.attached_pic]
    return max(without_covers, key=preference, default=None)


def packet_time(packet: Packet) -> float | None:
    ticks = packet.dts if packet.pts is None else packet.pts
    return None if ticks is None else to_seconds(ticks, packet.stream)


def to_seconds(ticks: int | None, track: Stream) -> float:
    unit = track.time_base
    return ticks * unit.numerator / unit.denominator if ticks and unit else 0.0


def length_seconds(ticks: int | None, track: Stream) -> float:
    """How long a packet or frame lasts. A picture that does not say lasts the usual time."""
    if ticks or track.type != "video":
        return to_seconds(ticks, track)
    return 1 / float(track.guessed_rate or 25)


class Recording:
    """One pass over a file. `picture` and `sound` are its main tracks, or None."""

    def __init__(self, source: Source) -> None:
        import av

        with ExitStack() as stack:
            file = stack.enter_context(source.open())
            try:
                self._container = stack.enter_context(_open(file))
            except av.FFmpegError:
                raise MediaError(
                    "it is cut off, or not sound or video of a known format; "
                    "pass a whole file, not a playlist or a link"
                ) from None
            self.format_name = self._container.format.name
            self.picture = _main_track(self._container.streams.video)
            self.sound = _main_track(self._container.streams.audio)
            self._stated_duration = _stated_duration(source, self.format_name)
            # A guess from the first frames' bit rate can be many times too long.
            guessed = self.format_name in ("mp3", "aac") and not self._stated_duration
            limits.check_duration(0 if guessed else (self._container.duration or 0) / 1e6)
            self._opened = stack.pop_all()

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def origin(self) -> float:
        """The timestamp of time 0: the first picture's, unless sound starts clearly earlier."""
        starts = [
            to_seconds(track.start_time, track) for track in (self.picture, self.sound) if track
        ]
        return starts[0] if starts[0] - starts[-1] <= SLACK_SECONDS else starts[-1]

    def measure(self, track: Stream | None) -> float:
        """When `track` ends, counted from the origin. This uses up the pass."""
        if track is None:
            return 0.0
        origin, end = self.origin, 0.0
        for packet in self.packets(track):
            if not packet.is_discard:
                time = packet_time(packet)
                start = end if time is None else time - origin
                end = max(end, start + length_seconds(packet.duration, track))
        return round(end, 9)  # so that 7.9 + 0.1 is 8

    def packets(self, track: Stream) -> Iterator[Packet]:
        """The packets of `track`. Raises after the last if the file stops short of its header."""
        if track.codec_context is None:
            raise MediaError(f"av cannot decode its {track.type} track; convert it to MP4")
        return self._read_packets(track)

    def _read_packets(self, track: Stream) -> Iterator[Packet]:
        ends: dict[int, float] = {}
        longest_gap = 0.0  # the last frame may last as long as any, without saying so
        stated = self._stated_duration
        for packet in self._container.demux():
            if packet.size == 0:
                continue
            index, start = packet.stream.index, packet_time(packet)
            if start is not None:
                end = ends.get(index, start)
                longest_gap = max(longest_gap, start - end)
                ends[index] = max(end, start + to_seconds(packet.duration, packet.stream))
            if stated and packet.is_corrupt:
                raise MediaError(
                    f"it is cut off or damaged at {start or 0:.1f} s of {stated:.1f} s; "
                    "get a whole copy"
                )
            if index == track.index:
                yield packet

        reached = max(ends.values(), default=0.0)
        if stated and reached + longest_gap + SLACK_SECONDS < stated:
            raise MediaError(
                f"it is cut off after {reached:.1f} s of {stated:.1f} s; get a whole copy"
            )
