"""Video, as frames and the sound that goes with them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.audio import Audio
from omni_cpp.media.image import Image
from omni_cpp.media.pcm import RATE, with_length
from omni_cpp.media.picture_track import PictureTrack
from omni_cpp.media.recording import SLACK_SECONDS, Recording
from omni_cpp.media.schedule import Shot, chat_shots, nth_shot, span_lengths
from omni_cpp.media.sound_track import SoundTrack, decode_sound
from omni_cpp.media.source import Encoded, Source, reporting

MIN_LAST_SAMPLES = 1600  # the shortest span of sound that chat ends with


class Video:
    """A video from a path or a file's bytes, decoded as it is read. Either track may be missing.

    `fps` frames are taken from each second. With `stack_frames` above 1, each is followed by one
    picture made of `stack_frames - 1` more frames from the time up to the next.
    """

    def __init__(self, x: Encoded, fps: float = 1, stack_frames: int = 1) -> None:
        if not (isinstance(fps, float | int | np.number) and 0 < fps <= limits.MAX_FPS):
            raise MediaError(f"fps must be above 0 and at most {limits.MAX_FPS}, not {fps!r}")
        if not (
            isinstance(stack_frames, int | np.integer)
            and 1 <= stack_frames <= limits.MAX_STACK_FRAMES
        ):
            raise MediaError(
                f"stack_frames must be a whole number from 1 to {limits.MAX_STACK_FRAMES}, "
                f"not {stack_frames!r}"
            )
        self.fps = float(fps)
        self.stack_frames = int(stack_frames)
        self._source = Source(x, limits.MAX_RECORDING_BYTES)
        with reporting(self._source.name), Recording(self._source) as recording:
            self.has_picture = recording.picture is not None
            self.has_sound = recording.sound is not None
            if not (self.has_picture or self.has_sound):
                raise MediaError("it has neither a picture track nor a sound track")

    @cached_property
    def duration(self) -> float:
        """In seconds. Headers may not say, so this reads through the file without decoding it."""
        picture_end, sound_end = self._ends
        sound_outlasts = not self.has_picture or sound_end > picture_end + SLACK_SECONDS
        duration = sound_end if sound_outlasts else picture_end
        with reporting(self._source.name):
            limits.check_duration(duration)
        return duration

    @cached_property
    def _ends(self) -> tuple[float, float]:
        """Of the picture track and of the sound track."""
        with reporting(self._source.name):
            with Recording(self._source) as recording:
                picture_end = recording.measure(recording.picture)
            with Recording(self._source) as recording:
                return picture_end, recording.measure(recording.sound)

    def seconds(self) -> Iterator[tuple[Image | Audio, ...]]:
        """Yields each second's frames, then its 16,000 samples of sound."""
        shots = (nth_shot(index, self.fps, self.stack_frames) for index in itertools.count())
        shot = next(shots)
        with self._tracks() as (pictures, sound):
            for second in itertools.count():
                if _has_ended(pictures, sound, second):
                    return
                parts: list[Image | Audio] = []
                while pictures and shot.time < second + 1:
                    if shot.time == second or pictures.lasts_past(shot.time):
                        parts += _take(pictures, shot)
                    shot = next(shots)
                if sound:
                    parts.append(Audio(sound.read(RATE)))
                yield tuple(parts)

    def parts(self) -> list[Image | Audio]:
        """The video as a chat message: up to 64 times a frame, its sound and its stack."""
        if not self.has_picture:
            return [Audio(self._source.content)]
        shots = chat_shots(self.duration, self.fps, self.stack_frames)
        parts: list[Image | Audio] = []
        with self._tracks() as (pictures, sound):
            for shot, length in zip(shots, span_lengths(shots, self.duration), strict=True):
                images = _take(pictures, shot) if pictures else []
                parts += images[:1]
                if sound:
                    padded = max(length, MIN_LAST_SAMPLES) if shot is shots[-1] else length
                    parts.append(Audio(with_length(sound.read(length), padded)))
                parts += images[1:]
        return parts

    def __repr__(self) -> str:
        return f"<Video {self._source.name}>"

    @contextmanager
    def _tracks(self) -> Iterator[tuple[PictureTrack | None, SoundTrack | None]]:
        # Each track has its own pass over the file, so neither queues up while the other is read.
        with reporting(self._source.name), ExitStack() as stack:
            pictures = sound = None
            recording = stack.enter_context(Recording(self._source))
            if recording.picture:
                pictures = PictureTrack(recording, recording.picture)
                recording = stack.enter_context(Recording(self._source))
            if recording.sound:
                sound = SoundTrack(decode_sound(recording, recording.origin if pictures else None))
            yield pictures, sound


def _has_ended(pictures: PictureTrack | None, sound: SoundTrack | None, second: int) -> bool:
    if pictures and pictures.lasts_past(second):
        return False
    # Sound that barely outlasts the pictures is the codec's padding.
    padding = max(0.0, pictures.end + SLACK_SECONDS - second) if pictures else 0.0
    return not (sound and sound.has(int(padding * RATE) + 1))


def _take(pictures: PictureTrack, shot: Shot) -> list[Image]:
    """The shot's frame, then its stack if the track lasts long enough to have one."""
    frame = pictures.at(shot.time)
    stacked = [pictures.at(time).pixels for time in shot.stacked if pictures.lasts_past(time)]
    if not stacked:
        return [frame]
    from omni_cpp._native.media import stack_pictures

    return [frame, Image(stack_pictures(stacked))]
