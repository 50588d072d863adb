"""The parts of a message, as the native runtime takes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from omni_cpp._native import runtime
from omni_cpp.encoded import EncodedAudio, EncodedImage
from omni_cpp.errors import Error
from omni_cpp.media import Audio, Image, Video
from omni_cpp.options import choose, utf8

Part = str | Image | Audio | Video | EncodedImage | EncodedAudio
Input = Part | Sequence[Part] | Sequence[Mapping[str, Any]]
NativePart = runtime.TextPart | runtime.ImagePart | runtime.AudioPart | runtime.EncodedPart


def to_message(
    parts: Sequence[Part], role: str, *, chunk: bool, last: bool, special: bool, slices: int = 1
) -> runtime.Message:
    """`slices` is how many the session cuts a video's frame into, at most."""
    native_role = choose("role", role, runtime.Role.__members__)
    flat = [
        each
        for part in parts
        for each in (part.parts(slices) if isinstance(part, Video) else [part])
    ]
    native = [_to_part(part, special) for part in flat]
    has_video = any(isinstance(part, Video) for part in parts)
    return runtime.Message(native_role, native, chunk, last, has_video)


def _to_part(part: object, special: bool) -> NativePart:
    if isinstance(part, str):
        return runtime.TextPart(utf8(part), special)
    if isinstance(part, Image):
        return image_part(part)
    if isinstance(part, Audio):
        return runtime.AudioPart(part.samples)
    if isinstance(part, EncodedImage | EncodedAudio):
        return part._native()
    raise Error(
        f"a part cannot be a {type(part).__name__}; "
        "give a str, or wrap it in omni.Image, omni.Audio or omni.Video"
    )


def image_part(image: Image, max_slices: int | None = None) -> runtime.ImagePart:
    limit = max_slices if image.max_slices is None else image.max_slices
    return runtime.ImagePart(image.pixels, limit)


def to_history(given: Input) -> list[tuple[str, list[Part]]]:
    """(role, parts) for each message of what `Model.chat` accepts."""
    items = _as_list(given)
    if not any(isinstance(item, Mapping) for item in items):
        return [("user", items)]
    for index, item in enumerate(items):
        if not (isinstance(item, Mapping) and "role" in item and "content" in item):
            raise Error(f'message {index} must be a dict with a "role" and a "content"')
    return [(item["role"], _as_list(item["content"])) for item in items]


def _as_list(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
