"""The one form that a request for a reply takes, whichever protocol it came by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from omni_cpp.options import Sampling

MAX_MESSAGES = 1024
NO_LIMIT = 2**30  # tokens, which no context holds


def to_seed(seed: int | None) -> int | None:
    """Clients send any integer, and a session takes 32 bits. In llama.cpp and vLLM, -1 is none."""
    return None if seed is None or seed == -1 else seed % 2**32


@dataclass(frozen=True)
class Media:
    """A file, or for "samples" raw float32 at 16 kHz. `data` is its bytes, or their base64."""

    kind: Literal["image", "audio", "samples", "video"]
    data: str | bytes = field(repr=False)
    param: str  # where the client put it
    max_slices: int | None = None
    stack_frames: int = 1


@dataclass(frozen=True)
class VoiceChoice:
    """A voice of the server's, either half of which a recording may replace."""

    name: str | None = None
    shown: Media | None = None  # in the decoder's prompt
    spoken: Media | None = None  # for the vocoder; by default, `shown`


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: Sequence[tuple[str, Sequence[str | Media]]] = ()
    read_aloud: str | None = None  # this is the reply, and only speech is made
    system: str | None = None
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    max_tokens: int | None = None
    max_context: int | None = None  # tokens, if the server's own context is larger
    stop: Sequence[str] = ()
    think: bool = False
    speak: bool = False
    voice: VoiceChoice = field(default_factory=VoiceChoice)
    tts_template: bool | None = None
    max_slices: int | None = None
    omni_mode: bool = False
    cache_key: str | None = None
    is_chat: bool = True  # a later request may continue it

    @property
    def has_video(self) -> bool:
        parts = (part for _, parts in self.messages for part in parts)
        return any(isinstance(part, Media) and part.kind == "video" for part in parts)
