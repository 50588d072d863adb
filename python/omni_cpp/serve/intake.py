"""A client's media, decoded within the server's limits. It is always bytes, and never a name."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from omni_cpp.errors import ContextFull, MediaError
from omni_cpp.media import Audio, Image, Video
from omni_cpp.media.budget import SOUND_TOKENS_PER_SECOND, VIEW_TOKENS
from omni_cpp.media.image import picture_size
from omni_cpp.media.limits import check_pixels
from omni_cpp.media.pcm import NO_SAMPLES, RATE, Samples, full_scale_of
from omni_cpp.media.recording import Recording
from omni_cpp.media.shrink import USUAL_MAX_SLICES
from omni_cpp.media.sound_track import decode_sound
from omni_cpp.media.source import Source, reporting
from omni_cpp.media.video import sampled_size
from omni_cpp.parts import Part
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.request import Media, Messages

# docs/serving.md lists these.
MAX_PICTURE_PIXELS = 1 << 26
MAX_FRAME_PIXELS = 3840 * 2160  # of a live call
MAX_TOTAL_PIXELS = 64 * MAX_FRAME_PIXELS  # of a request's pictures, or a video's sampled frames
MAX_SECONDS = 600
MAX_CHARACTERS_PER_TOKEN = 32  # more text than this cannot fit, and is not even tokenized


def decode(messages: Messages, context: int) -> list[dict[str, Any]]:
    """As the input of a chat. Decoding stops as soon as the context is sure to be too small."""
    tokens, pixels = 0.0, 0

    def take(given: str | Media) -> Part:
        nonlocal tokens, pixels
        part: Part
        if isinstance(given, str):
            part, least = given, len(given) / MAX_CHARACTERS_PER_TOKEN
        elif given.kind == "image":
            part, least = picture(given), VIEW_TOKENS
            pixels += part.pixels.size // 3
        elif given.kind == "video":
            part, least = _ClientVideo(given), 0  # which the session decodes, if it fits
        else:
            part = Audio(samples(given))
            least = int(part.duration * SOUND_TOKENS_PER_SECOND)
        if (tokens := tokens + max(1, least)) > context:
            raise ContextFull(
                f"the prompt has more than the {context} tokens that the context holds"
            )
        if pixels > MAX_TOTAL_PIXELS:
            raise MediaError(f"the pictures have over {MAX_TOTAL_PIXELS:,} pixels; scale them down")
        return part

    return [{"role": role, "content": list(map(take, parts))} for role, parts in messages]


def picture(media: Media, max_pixels: int = MAX_PICTURE_PIXELS) -> Image:
    with _blaming(media):
        with reporting("the picture"):
            content = _content(media)
            check_pixels(*picture_size(io.BytesIO(content)), max_pixels)
        return Image(content, media.max_slices)


def samples(media: Media, max_seconds: int = MAX_SECONDS, rate: int = RATE) -> Samples:
    """`rate` is that of raw samples, which come back at it."""
    blocks, count = [NO_SAMPLES], 0
    with _blaming(media), reporting("the sound"):
        content = _content(media)
        for block in _raw(content) if media.kind == "samples" else _recorded(content):
            blocks.append(block)
            count += len(block)
            if count > max_seconds * rate:
                raise MediaError(f"it lasts more than {max_seconds:,} s; cut it into parts")
    return np.concatenate(blocks)


def _raw(content: bytes) -> Iterator[Samples]:
    if content.startswith(b"RIFF") or len(content) % 4:
        raise MediaError("it must be float32 samples of 4 bytes each, without a header")
    values = np.frombuffer(content, "<f4")
    if not np.isfinite(values).all():
        raise MediaError("it has NaN or infinite samples; send little-endian float32")
    yield (values / np.float32(full_scale_of(values))).clip(-1, 1)


def _recorded(content: bytes) -> Iterator[Samples]:
    with Recording(Source(content)) as recording:
        yield from decode_sound(recording)


class _ClientVideo(Video):
    def __init__(self, media: Media) -> None:
        self._media = media
        with _blaming(media):
            super().__init__(_content(media), stack_frames=media.stack_frames)
            if self.duration > MAX_SECONDS:
                raise MediaError(f"the video lasts longer than {MAX_SECONDS} s; cut it into parts")
            frames, width, height = sampled_size(self)
            check_pixels(width, height, MAX_TOTAL_PIXELS // max(1, frames))

    def parts(self, max_slices: int = USUAL_MAX_SLICES) -> list[Image | Audio]:
        with _blaming(self._media):
            return super().parts(max_slices)


def _content(media: Media) -> bytes:
    data = media.data
    if isinstance(data, str):
        if data.startswith("data:"):
            data = data.partition(";base64,")[2]
        try:
            data = base64.b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise MediaError("media must come inline, as base64 or a base64 data: URL") from None
    if not data:
        raise MediaError("it is empty")
    return data


@contextmanager
def _blaming(media: Media) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise Refusal(f"{media.param}: {error}", code="invalid_media", param=media.param) from None
