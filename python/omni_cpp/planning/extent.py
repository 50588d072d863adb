"""The sizes of an input, which are all that its cost depends on."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from omni_cpp.errors import Error
from omni_cpp.media import Audio, Image, Video, image, limits
from omni_cpp.media.pcm import RATE
from omni_cpp.media.recording import SLACK_SECONDS, Recording, to_seconds
from omni_cpp.media.sound_track import decode_sound
from omni_cpp.media.source import Source, reporting
from omni_cpp.planning.result import Size


@dataclass(frozen=True)
class Track:
    """A picture track as its header has it, before any rotation."""

    size: Size
    duration: float | None
    stated_frames: int
    frames: int


@dataclass(frozen=True)
class Extent:
    """`kind` is "image", "audio" or "video". Of a described video there is no `track`."""

    name: str
    kind: str
    size: Size | None = None
    duration: float = 0
    samples: int | None = None  # at 16 kHz
    picture_end: float = 0
    sound_end: float = 0  # on the pictures' time line, with the codec's padding
    max_slices: int | None = None
    fps: float | None = None
    stack_frames: int | None = None
    track: Track | None = None


def check_number(name: str, value: Any, least: float, most: float, *, whole: bool = True) -> None:
    kinds = (int, np.integer) if whole else (int, float, np.number)
    if not (isinstance(value, kinds) and least <= value <= most):
        kind = "a whole number" if whole else "a number"
        raise Error(f"{name} cannot be {value!r}; use {kind} from {least:,} to {most:,}")


def describe(duration: float | None, size: Size | None, samples: int | None) -> list[Extent]:
    """A video has a duration and a size, a picture only a size, and a sound no size."""
    longest = limits.MAX_HOURS * 3600
    if samples is not None:
        check_number("audio_samples", samples, 0, longest * RATE)
        samples = int(samples)
    if duration is not None:
        check_number("duration", duration, 0.001, longest, whole=False)
    if size is None:
        if duration is not None:
            if samples is not None:
                raise Error(
                    "a sound has a duration or audio samples, not both; a video needs a size"
                )
            samples = round(duration * RATE)
        return [] if samples is None else [_sound("sound", samples)]
    if not (isinstance(size, tuple | list) and len(size) == 2):
        raise Error(f"size cannot be {size!r}; give (width, height)")
    for side in size:
        check_number("a side", side, 1, limits.MAX_PICTURE_PIXELS)
    size = int(size[0]), int(size[1])
    with reporting("size"):
        limits.check_pixels(*size, limits.MAX_PICTURE_PIXELS)
    if duration is None:
        return [Extent("picture", "image", size), *describe(None, None, samples)]
    heard = round(duration * RATE) if samples is None else samples
    whole = heard / RATE if heard / RATE > duration + SLACK_SECONDS else float(duration)
    return [Extent("video", "video", size, whole, heard or None, float(duration), heard / RATE)]


def measure(media: Any) -> Extent:
    """Of an `Image`, an `Audio`, a `Video`, or a file of any of these kinds."""
    if isinstance(media, Image):
        return _picture(repr(media), media)
    if isinstance(media, Audio):
        return _sound(repr(media), len(media.samples))
    if isinstance(media, Video):
        return _video(media, fps=media.fps, stack_frames=media.stack_frames)
    source = Source(media, limits.MAX_RECORDING_BYTES)
    name = os.path.basename(source.name)
    with reporting(source.name), source.open() as file:
        is_picture = image.is_picture(file)
    if is_picture:
        return _picture(name, Image(media))
    video = Video(media)
    return _video(video) if video.has_picture else _sound(name, _count_samples(source))


def _picture(name: str, picture: Image) -> Extent:
    height, width, _ = picture.pixels.shape
    return Extent(name, "image", (width, height), max_slices=picture.max_slices)


def _sound(name: str, samples: int) -> Extent:
    return Extent(name, "audio", duration=samples / RATE, samples=samples, sound_end=samples / RATE)


def _count_samples(source: Source, origin: float | None = None) -> int:
    with reporting(source.name), Recording(source) as recording:
        return sum(map(len, decode_sound(recording, origin)))


def _video(video: Video, **options: Any) -> Extent:
    source = video._source
    name = os.path.basename(source.name)
    samples = _count_samples(source) if video.has_sound else None
    with reporting(source.name), Recording(source) as recording:
        stream = recording.picture
        if stream is None:
            return replace(_sound(name, samples or 0), kind="video")
        stated = to_seconds(stream.duration, stream) or None
        frames = stream.frames or sum(1 for _ in recording.packets(stream))
        track = Track((stream.width, stream.height), stated, stream.frames, frames)
        origin = recording.origin
    with video._tracks() as (pictures, _):
        size = _picture(name, pictures.at(0)).size if pictures else None
    ends = video._ends[0], _count_samples(source, origin) / RATE if video.has_sound else 0
    return Extent(name, "video", size, video.duration, samples, *ends, track=track, **options)
