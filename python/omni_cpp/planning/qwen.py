"""Qwen3-Omni's tokens, as LLaMA-Factory 0.9.5 prepares its training data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from omni_cpp.errors import Error
from omni_cpp.media import limits
from omni_cpp.media.pcm import RATE
from omni_cpp.planning.extent import Extent, check_number
from omni_cpp.planning.result import InputPlan, Plan, Size, Span

NAME = "qwen3-omni"
PATCH = 16
CELL = 2 * PATCH  # four patches merge into a token
PROCESSOR_PIXELS = (3136, 12_845_056)
HOP_SAMPLES = 160
AUDIO_TOKENS_PER_SECOND = 13
# A chunk is 2 s at 25 positions a second. An audio token counts as one position, although a second
# has only 13, so a chunk of sound lasts 3.85 s.
POSITIONS_PER_SECOND, CHUNK_POSITIONS = 25, 50


@dataclass(frozen=True, kw_only=True)
class Options:
    video_fps: float = 2
    video_maxlen: int = 128
    video_max_pixels: int = 65_536
    video_min_pixels: int = 256
    image_max_pixels: int = 589_824
    image_min_pixels: int = 1024
    use_audio_in_video: bool = False
    audio_max_seconds: float | None = None

    def __post_init__(self) -> None:
        check_number("video_fps", self.video_fps, 0.00001, 1000, whole=False)
        check_number("video_maxlen", self.video_maxlen, 1, 1_000_000)
        for name in (
            "video_max_pixels",
            "video_min_pixels",
            "image_max_pixels",
            "image_min_pixels",
        ):
            check_number(name, getattr(self, name), 1, limits.MAX_PICTURE_PIXELS)
        if self.audio_max_seconds is not None:
            check_number("audio_max_seconds", self.audio_max_seconds, 0.01, 10**6, whole=False)


def _scaled(size: Size, pixels: int) -> Size:
    factor = math.sqrt(pixels / (size[0] * size[1]))
    return int(size[0] * factor), int(size[1] * factor)


def resize(size: Size, least: int, most: int) -> Size:
    """LLaMA-Factory's scaling, and then the processor's."""
    scaled = _scaled(size, most) if math.prod(size) > most else size
    if not all(scaled):
        raise Error(f"{size[0]} x {size[1]} is too thin to scale to {most:,} pixels; crop it")
    if math.prod(scaled) < least:
        scaled = _scaled(scaled, least)
    width, height = (max(side, 28) for side in scaled)
    width = height * 180 if width / height > 200 else width
    height = width * 180 if height / width > 200 else height

    cells = [round(side / CELL) for side in (width, height)]
    if math.prod(cells) * CELL**2 > PROCESSOR_PIXELS[1]:
        shrink = math.sqrt(width * height / PROCESSOR_PIXELS[1])
        cells = [max(1, math.floor(side / shrink / CELL)) for side in (width, height)]
    elif math.prod(cells) * CELL**2 < PROCESSOR_PIXELS[0]:
        grow = math.sqrt(PROCESSOR_PIXELS[0] / (width * height))
        cells = [math.ceil(side * grow / CELL) for side in (width, height)]
    return cells[0] * CELL, cells[1] * CELL


def audio_tokens(samples: int, options: Options) -> int:
    if options.audio_max_seconds is not None:
        samples = min(samples, round(options.audio_max_seconds * RATE))
    seconds, frames = divmod(-(-samples // HOP_SAMPLES), 100)
    return seconds * AUDIO_TOKENS_PER_SECOND + -(-frames // 8)


def _sample(extent: Extent, options: Options) -> tuple[int, float]:
    """How many frames are taken, and at what rate."""
    track = extent.track
    duration = track.duration if track else extent.picture_end
    frames = min(options.video_maxlen, track.frames if track else options.video_maxlen)
    if duration is None:
        return frames, options.video_fps
    if track and not track.stated_frames:
        return frames, options.video_maxlen / duration
    frames = min(frames, max(1, math.floor(duration * options.video_fps)))
    return frames, frames / duration


def _video_chunks(index: int, pairs: int, tokens: int, fps: float) -> list[Span]:
    """`tokens` are those of one pair of frames. The arithmetic is float32, as it is there."""
    positions = np.arange(pairs, dtype=np.float32) * np.float32(2 / fps) * POSITIONS_PER_SECOND
    cuts = [0]
    for pair, position in enumerate(positions.astype(np.int64).tolist()):
        # After a gap of several chunks it catches up by one chunk for each token.
        owed = position // CHUNK_POSITIONS - (len(cuts) - 1)
        cuts += range(pair * tokens, pair * tokens + min(owed, tokens))
    cuts.append(pairs * tokens)
    return [
        Span(index, "video", start // tokens * 2 / fps, -(-end // tokens) * 2 / fps, end - start)
        for start, end in itertools.pairwise(cuts)
    ]


def _audio_chunks(index: int, tokens: int) -> list[Span]:
    cuts = [*range(0, tokens, CHUNK_POSITIONS), tokens]
    rate = AUDIO_TOKENS_PER_SECOND
    return [Span(index, "audio", a / rate, b / rate, b - a) for a, b in itertools.pairwise(cuts)]


def plan(extents: Sequence[Extent], options: Options) -> Plan:
    result = Plan(NAME)
    for extent in extents:
        duration = None if extent.kind == "image" else extent.duration
        result.inputs.append(InputPlan(extent.name, extent.kind, extent.size, duration))
    sound_of = _pair_sounds(extents, options, result.notes)
    for index, (extent, shown) in enumerate(zip(extents, result.inputs, strict=True)):
        if extent.size is None:
            if index not in sound_of.values():
                shown.audio_tokens = audio_tokens(extent.samples or 0, options)
                result.timeline.append(Span(index, "audio", 0, extent.duration, shown.audio_tokens))
                result.total_tokens += 2
            continue
        if extent.kind == "image":
            shown.frames, fps = 1, 0.0
            shown.resized = resize(extent.size, options.image_min_pixels, options.image_max_pixels)
        else:
            shown.frames, fps = _sample(extent, options)
            size = extent.track.size if extent.track else extent.size
            shown.resized = resize(size, options.video_min_pixels, options.video_max_pixels)
            if extent.track and not extent.track.stated_frames:
                result.notes.append(
                    f"{extent.name} states no frame count, so its first {shown.frames} frames "
                    "are taken, whatever the rate; convert it to MP4"
                )
        width, height = shown.resized
        pairs, tokens = -(-shown.frames // 2), width // CELL * (height // CELL)
        shown.grid_thw = (pairs, height // PATCH, width // PATCH)
        shown.visual_tokens = pairs * tokens
        result.total_tokens += 2
        if (sound := sound_of.get(index)) is None:
            result.timeline.append(Span(index, extent.kind, 0, extent.duration, pairs * tokens))
            continue
        heard = audio_tokens(extents[sound].samples or 0, options)
        result.inputs[sound].audio_tokens = heard
        chunks = _video_chunks(index, pairs, tokens, fps), _audio_chunks(sound, heard)
        result.timeline += [
            span for both in itertools.zip_longest(*chunks) for span in both if span
        ]
        result.total_tokens += 2
    result.total_tokens += result.media_tokens
    return result


def _pair_sounds(extents: Sequence[Extent], options: Options, notes: list[str]) -> dict[int, int]:
    """The input whose sound is interleaved with each video: a sound file each, or else its own."""
    videos = [index for index, each in enumerate(extents) if each.kind == "video" and each.size]
    sounds = [index for index, each in enumerate(extents) if not each.size]
    own = {index: index for index in videos if extents[index].samples is not None}
    if not options.use_audio_in_video:
        if not sounds and any(extents[index].track for index in own):
            notes.append("a video's sound is counted only with use_audio_in_video")
        return {}
    if videos and sounds and len(videos) != len(sounds):
        raise Error(
            f"with audio in video, {len(videos)} videos cannot share {len(sounds)} sounds; "
            "give one sound for each, or none to use their own"
        )
    return dict(zip(videos, sounds, strict=False)) if sounds else own


def cheaper(extents: Sequence[Extent], options: Options) -> list[dict[str, float]]:
    """Options of falling cost, in which the frame rate and the pixels give way by equal shares."""
    videos = [each for each in extents if each.kind == "video" and each.size]
    start: dict[str, float] = {}
    for kind in ("video", "image"):
        if sizes := [math.prod(each.size) for each in extents if each.kind == kind and each.size]:
            start[f"{kind}_max_pixels"] = min(max(sizes), getattr(options, f"{kind}_max_pixels"))
    fps = min(options.video_fps, max((_sample(each, options)[1] for each in videos), default=1))
    steps = [start | ({"video_fps": options.video_fps} if videos else {})]
    for share in 0.99 ** np.arange(1, 1200):
        step: dict[str, float] = {
            name: min(pixels, max(int(pixels * share), 4 * CELL**2))
            for name, pixels in start.items()
        }
        steps.append(
            step | ({"video_fps": max(float(f"{fps * share:.3g}"), 1e-5)} if videos else {})
        )
    return steps
