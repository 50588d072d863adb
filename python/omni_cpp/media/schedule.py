"""Which moments of a video the model is shown."""

import math
from dataclasses import dataclass

from omni_cpp.media.pcm import RATE

MAX_CHAT_FRAMES = 64


@dataclass(frozen=True)
class Shot:
    """A frame's time, and the times of the frames that are stacked into one picture after it."""

    time: float
    stacked: tuple[float, ...] = ()


def nth_shot(index: int, fps: float, stack_frames: int) -> Shot:
    stacked = tuple((index + step / stack_frames) / fps for step in range(1, stack_frames))
    return Shot(index / fps, stacked)


def chat_shots(duration: float, fps: float, stack_frames: int) -> list[Shot]:
    """Every shot of a short video, or 64 frames spread over a long one."""
    count = max(1, math.ceil(duration * fps - 1e-6))
    if count <= MAX_CHAT_FRAMES:
        return [nth_shot(index, fps, stack_frames) for index in range(count)]
    # The makers pick from a grid of tenths, in floating point, and so does this.
    last = int(duration / 0.1) - 1
    tenths = [int(index * (last / (MAX_CHAT_FRAMES - 1))) for index in range(MAX_CHAT_FRAMES - 1)]
    return [Shot(tenth / 10) for tenth in sorted({*tenths, last})]


def span_lengths(shots: list[Shot], duration: float) -> list[int]:
    """How many samples follow each shot."""
    starts = [int(shot.time * RATE) for shot in shots]
    ends = [*starts[1:], int(duration * RATE)]
    return [end - start for start, end in zip(starts, ends, strict=True)]
