"""Transcribes a recording of any length, a piece at a time."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from omni_cpp.engine.admission import Ticket
from omni_cpp.engine.reply import ReplyStream
from omni_cpp.engine.tasks import in_thread
from omni_cpp.errors import Error
from omni_cpp.events import Text, Usage
from omni_cpp.media import Audio
from omni_cpp.media.pauses import split_at_pauses
from omni_cpp.media.pcm import RATE
from omni_cpp.parts import Input, Part

if TYPE_CHECKING:
    from omni_cpp.engine.engine import Engine

# OpenBMB's words for this task.
TRANSCRIBE = "Please listen to the audio snippet carefully and transcribe the content."
PIECE_SECONDS = 30  # what the audio tower hears at once
_TOKENS_PER_SECOND = 20  # ten of sound, and room for ten of text, which is beyond any speaker
_TEMPLATE_TOKENS = 32

# Chinese and Japanese, with their punctuation, which put no space between words.
_UNSPACED = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


@dataclass(frozen=True)
class Segment:
    """A piece's transcript, with the space that joins it to the one before. Times are seconds.

    `is_cut` says that a token limit left words out.
    """

    start: float
    end: float
    text: str
    is_cut: bool
    usage: Usage


def instruction_for(languages: Sequence[str], keywords: Sequence[str], prompt: str) -> str:
    text = TRANSCRIBE
    if languages:
        text += f" The language is {' or '.join(dict.fromkeys(_listed(languages)))}."
    if keywords:
        text += f" These words may occur: {', '.join(_listed(keywords))}."
    if prompt:
        text += f" Context: {prompt}"
    return text + "\n"


async def transcribe(
    engine: Engine,
    audio: Audio | Callable[[], Audio],
    instruction: str,
    tokens_left: int | None,
    ask: Callable[[Input, Ticket, int | None], ReplyStream],
) -> AsyncGenerator[Text | Segment, None]:
    def cut() -> tuple[Audio, list[slice]]:
        whole = audio() if callable(audio) else audio
        if not isinstance(whole, Audio):
            raise Error(f"cannot transcribe a {type(whole).__name__}; wrap it in omni.Audio")
        # In a small context, pieces are short enough to leave room for their transcripts.
        room = engine.chat_context - _TEMPLATE_TOKENS
        seconds = (room - len(engine.model.tokenize(instruction))) // _TOKENS_PER_SECOND
        return whole, split_at_pauses(whole.samples, max(1, min(PIECE_SECONDS, seconds)))

    with engine.ticket() as ticket:
        await ticket.wait()  # one slot for all the pieces, which so bounds the sound in memory
        whole, pieces = await in_thread(cut, is_heavy=True)
        transcript = ""
        for piece in pieces:
            if tokens_left == 0:
                yield Segment(piece.start / RATE, whole.duration, "", True, Usage())
                return
            text, sound = "", Audio._of(whole.samples[piece])
            parts: list[Part] = [instruction, sound]
            async with ask(parts, ticket, tokens_left) as stream:
                async for event in stream:
                    if isinstance(event, Text):
                        more = event.text if text else _joined(transcript, event.text)
                        text += more
                        yield Text(more, event.tokens)
            transcript += text
            usage, is_cut = stream.reply.usage, stream.reply.reason == "limit"
            if tokens_left and tokens_left > 0:
                tokens_left -= usage.output_tokens
            yield Segment(piece.start / RATE, piece.stop / RATE, text, is_cut, usage)


def _listed(words: Sequence[str]) -> Sequence[str]:
    return [words] if isinstance(words, str) else words


def _joined(before: str, text: str) -> str:
    """`text`, after a space if it needs one to follow `before`."""
    seam = before[-1:] + text[:1]
    needs_space = len(seam) == 2 and not any(c.isspace() or _UNSPACED.match(c) for c in seam)
    return f" {text}" if needs_space else text
