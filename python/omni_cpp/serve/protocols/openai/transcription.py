"""Transcribes a recording of any length, a piece at a time."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from omni_cpp.engine.tasks import in_thread
from omni_cpp.events import Text
from omni_cpp.media.pauses import split_at_pauses
from omni_cpp.media.pcm import RATE
from omni_cpp.options import Sampling
from omni_cpp.serve import intake
from omni_cpp.serve.replies import Finished, Usage
from omni_cpp.serve.request import Media, Request
from omni_cpp.serve.service import Service

MAX_RECORDING_SECONDS = 3600
PIECE_SECONDS = 30  # what the audio tower hears at once
_TOKENS_PER_SECOND = 20  # ten of sound, and room for ten of text, which is beyond any speaker
_TEMPLATE_TOKENS = 32

# Chinese and Japanese, with their punctuation, which put no space between words.
_UNSPACED = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


@dataclass(frozen=True, kw_only=True)
class Dictation:
    recording: Media
    instruction: str
    sampling: Sampling
    seed: int | None
    max_tokens: int | None  # of the whole transcript


@dataclass(frozen=True)
class Segment:
    """A piece's transcript, with the space that joins it to the one before. Times are seconds."""

    start: float
    end: float
    text: str
    is_cut: bool
    usage: Usage


async def transcribe(service: Service, asked: Dictation) -> AsyncGenerator[Text | Segment, None]:
    """For each piece, its text as it is written and then its `Segment`."""
    replies = service.replies
    with service.engine.ticket() as ticket:
        # One slot for all the pieces. It comes first, and so bounds how much sound is in memory.
        await ticket.wait()
        async with replies.decoders:
            samples = await in_thread(
                lambda: intake.samples(asked.recording, MAX_RECORDING_SECONDS)
            )
        seconds = _piece_seconds(service, asked.instruction)
        tokens_left, transcript = asked.max_tokens, ""
        for piece in await in_thread(lambda: split_at_pauses(samples, seconds)):
            if tokens_left == 0:
                yield Segment(piece.start / RATE, len(samples) / RATE, "", True, Usage())
                return
            sound = replace(asked.recording, kind="samples", data=samples[piece].tobytes())
            request = Request(
                messages=[("user", [asked.instruction, sound])],
                sampling=asked.sampling,
                seed=asked.seed,
                max_tokens=tokens_left,
                is_chat=False,
            )
            text, end = "", Finished()
            async with aclosing(replies.answer_with(ticket, request)) as events:
                async for event in events:
                    if isinstance(event, Text):
                        more = event.text if text else _joined(transcript, event.text)
                        text += more
                        yield Text(more, event.tokens)
                    elif isinstance(event, Finished):
                        end = event
            transcript += text
            tokens_left = tokens_left and tokens_left - end.usage.written
            yield Segment(piece.start / RATE, piece.stop / RATE, text, end.is_cut, end.usage)


def _piece_seconds(service: Service, instruction: str) -> int:
    """In a small context, pieces are short enough to leave room for their transcripts."""
    prompt = len(service.engine.model.tokenize(instruction)) + _TEMPLATE_TOKENS
    return max(1, min(PIECE_SECONDS, (service.replies.context - prompt) // _TOKENS_PER_SECOND))


def _joined(before: str, text: str) -> str:
    """`text`, after a space if it needs one to follow `before`."""
    seam = before[-1:] + text[:1]
    needs_space = len(seam) == 2 and not any(c.isspace() or _UNSPACED.match(c) for c in seam)
    return f" {text}" if needs_space else text
