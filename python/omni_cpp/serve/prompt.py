"""From a request's media to jobs for the towers, and from their rows to a session's parts."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from omni_cpp._native import media
from omni_cpp.encoded import EncodedAudio, EncodedImage
from omni_cpp.engine.towers import Embeddings, EncoderJob, Sight
from omni_cpp.errors import ContextFull
from omni_cpp.media import Audio, Image
from omni_cpp.media.pcm import NO_SAMPLES, RATE
from omni_cpp.serve import intake
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.request import Request

MAX_CHARACTERS_PER_ROW = 32  # more text than this cannot fit, and is not even tokenized
PIECE_SAMPLES = 30 * RATE
HOP_SAMPLES = 160
_CHARACTERS_PER_ROW = 4  # what a row of media weighs in a signature

History = list[tuple[str, list[str | EncodedImage | EncodedAudio]]]


@dataclass(frozen=True)
class Views:
    """A picture, cut up."""

    jobs: list[EncoderJob]
    columns: int

    @classmethod
    def cut(cls, image: Image, max_slices: int, sight: Sight) -> Views:
        plan = sight.plan(image, image.max_slices or max_slices)
        return cls([EncoderJob(view) for view in media.cut_views(image.pixels, plan)], plan.columns)

    def part(self, rows: Iterator[Embeddings]) -> EncodedImage:
        return EncodedImage(np.stack([next(rows) for _ in self.jobs]), self.columns)


@dataclass
class _Message:
    role: str
    parts: list[str | Views | Audio] = field(default_factory=list)
    pieces: list[EncoderJob] = field(default_factory=list)

    @property
    def sounds(self) -> list[Audio]:
        return [part for part in self.parts if isinstance(part, Audio)]


class Prompt:
    """Making one decodes and resizes, so it is for a thread.

    `voice_clip` is what the session will put into a system message that has no sound of its own.
    """

    def __init__(
        self, request: Request, sight: Sight | None, voice_clip: Audio | None, context: int
    ) -> None:
        self._rows_left = self._context = context
        self._rows_per_view = sight.rows_per_view if sight else 0
        self._messages = [_Message(role) for role, _ in request.messages]
        for message, (_, parts) in zip(self._messages, request.messages, strict=True):
            for part in parts:
                pieces = (
                    [part] if isinstance(part, str) else intake.decode(part, request.max_slices)
                )
                for each in pieces:
                    message.parts.append(self._take(each, request, sight))
        has_own_voice = any(first.role == "system" and first.sounds for first in self._messages[:1])
        self._cut_sounds(None if has_own_voice else voice_clip)
        self.jobs = [job for message in self._messages for job in _jobs(message)]
        self.signature = "".join(self._sign(message) for message in self._messages)

    def history(self, encoded: Sequence[Embeddings], width: int) -> History:
        """`encoded` has the rows of each of `jobs`."""
        rows = iter(encoded)
        history: History = []
        for message in self._messages:
            heard = np.concatenate(
                [np.zeros((0, width), np.float32), *(next(rows) for _ in message.pieces)]
            )
            history.append((message.role, []))
            for part in message.parts:
                if isinstance(part, Audio):
                    count = media.audio_row_count(len(part.samples))
                    history[-1][1].append(EncodedAudio(heard[:count], len(part.samples)))
                    heard = heard[count:]
                else:
                    history[-1][1].append(part if isinstance(part, str) else part.part(rows))
        return history

    def _take(
        self, part: str | Image | Audio, request: Request, sight: Sight | None
    ) -> str | Views | Audio:
        if isinstance(part, str):
            self._use_rows(max(1, len(part) // MAX_CHARACTERS_PER_ROW))
            return part
        if isinstance(part, Audio):
            self._use_rows(max(1, media.audio_row_count(len(part.samples))))
            return part
        if sight is None:
            raise Refusal("this server takes no pictures")
        usual = 1 if request.omni_mode or request.has_video else sight.max_slices
        views = Views.cut(part, request.max_slices or usual, sight)
        self._use_rows(len(views.jobs) * sight.rows_per_view)
        return views

    def _use_rows(self, count: int) -> None:
        self._rows_left -= count
        if self._rows_left < 0:
            raise ContextFull(
                f"the prompt has more than the {self._context} tokens that the context holds; "
                "shorten the input"
            )

    def _cut_sounds(self, voice_clip: Audio | None) -> None:
        """As a session does: a message's clips are joined, and all is padded to the longest."""
        joined = [
            np.concatenate([NO_SAMPLES, *(sound.samples for sound in message.sounds)])
            for message in self._messages
        ]
        longest = max(map(len, [voice_clip.samples if voice_clip else NO_SAMPLES, *joined]))
        padded_frames = -(-min(longest, PIECE_SAMPLES) // HOP_SAMPLES)
        for message, samples in zip(self._messages, joined, strict=True):
            for start in range(0, len(samples), PIECE_SAMPLES):
                piece = samples[start : start + PIECE_SAMPLES]
                if media.audio_row_count(len(piece)) > 0:
                    message.pieces.append(EncoderJob(piece, padded_frames))

    def _sign(self, message: _Message) -> str:
        """A text that shares about as long a start with another's as their rows do."""
        text = sign_text(message.role, "")
        for part in message.parts:
            if isinstance(part, str):
                text += part
                continue
            jobs = part.jobs if isinstance(part, Views) else message.pieces
            rows = (
                len(jobs) * self._rows_per_view
                if isinstance(part, Views)
                else media.audio_row_count(len(part.samples))
            )
            digest = hashlib.sha256(b"".join(job.key for job in jobs)).hexdigest()
            text += digest.ljust(rows * _CHARACTERS_PER_ROW)
        return text


def sign_text(role: str, text: str) -> str:
    return f"\0{role}\0{text}"


def _jobs(message: _Message) -> list[EncoderJob]:
    views = [part for part in message.parts if isinstance(part, Views)]
    return message.pieces + [job for each in views for job in each.jobs]
