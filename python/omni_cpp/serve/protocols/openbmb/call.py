"""A live call: its input is gathered into units of a second, and each has a deadline."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from omni_cpp.engine import AsyncSession, Ticket
from omni_cpp.engine.tasks import in_thread
from omni_cpp.errors import EncoderUnavailable
from omni_cpp.events import Event, Listen, Speech, Stats, Text, TurnEnd
from omni_cpp.media import Audio, Image
from omni_cpp.media.pcm import NO_SAMPLES, RATE, Resampler, Samples
from omni_cpp.options import Sampling
from omni_cpp.parts import Part
from omni_cpp.serve import intake
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.replies import Usage
from omni_cpp.serve.request import NO_LIMIT, Media, VoiceChoice

if TYPE_CHECKING:
    from omni_cpp.serve.service import Service

MAX_MESSAGE_SECONDS = 30
MAX_UNIT_CHARACTERS = 1000  # of typed text, which is read within the second's deadline
# A caller who sends faster than it could speak gets later and later deadlines, and past this lead
# none. They move a little slower than the clock, so that a lead wears off.
MAX_LEAD_SECONDS = 4
DEADLINE_STEP = 0.9
_RESAMPLER_DELAY = 64  # samples, made up for so that a second in is still a unit out


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    system: str | None = None
    voice: VoiceChoice = field(default_factory=VoiceChoice)
    speak: bool = True
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    rate: int = RATE
    max_turn_tokens: int | None = None
    max_context: int | None = None  # tokens, if the server's own context is larger
    cache_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class Input:
    audio: Media | None
    text: str = ""
    frames: Sequence[Media] = ()
    force_listen: bool = False
    arrival: float  # by time.monotonic


@dataclass(frozen=True)
class Unit:
    """What the model made of one second, up to its first speech. Any more comes in tails.

    A turn's last second may say several, and the first must play while the next is made.
    """

    events: list[Event]
    usage: Usage
    stats: Stats
    context_length: int
    is_tail: bool = True
    views: int = 0
    dropped_frames: int = 0  # for which no encoder was left

    @property
    def may_go_on(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], Speech)


class Call:
    def __init__(self, service: Service, ticket: Ticket, options: CallOptions) -> None:
        self._service, self._ticket, self._options = service, ticket, options
        self._session: AsyncSession | None = None
        self._resampler = Resampler(options.rate)
        self._due = -math.inf
        self._opening = Usage()  # the system prompt, which the first unit accounts for
        self._turn_tokens = 0  # of text, in the turn that the model is speaking
        # What waits for the next unit.
        self._samples = NO_SAMPLES if options.rate == RATE else np.zeros(_RESAMPLER_DELAY, "f4")
        self._frames: Sequence[Media] = ()
        self._text = ""
        self._force_listen = False

    async def open(self) -> None:
        service, options = self._service, self._options
        context = service.settings.call_context
        self._session = await service.engine.session(
            "duplex",
            ticket=self._ticket,
            cache_key=options.cache_key,
            voice=await in_thread(lambda: service.voices.find(options.voice)),
            seed=options.seed,
            system=options.system,
            speak=options.speak,
            sampling=options.sampling,
            context=min(context, options.max_context or context),
        )
        self._opening.count(self._session._session._native.rows)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def take(self, given: Input) -> AsyncGenerator[Unit, None]:
        """Answers each second that `given` completes."""
        if given.audio:
            heard = intake.samples(given.audio, MAX_MESSAGE_SECONDS, self._options.rate)
            self._samples = np.concatenate([self._samples, self._resampler.push(heard)])
        self._text = "\n".join(filter(None, [self._text, given.text]))
        if len(self._text) > MAX_UNIT_CHARACTERS:
            raise Refusal(f"input.text: send at most {MAX_UNIT_CHARACTERS:,} characters a second")
        self._frames = given.frames or self._frames
        self._force_listen |= given.force_listen
        while len(self._samples) >= RATE:
            second, self._samples = self._samples[:RATE], self._samples[RATE:]
            async with aclosing(self._answer(second, given.arrival)) as units:
                async for unit in units:
                    yield unit

    async def _answer(self, second: Samples, arrival: float) -> AsyncGenerator[Unit, None]:
        service, session, frames = self._service, self._session, self._frames
        assert session
        parts: list[Part] = [Audio(second), *filter(None, [self._text])]
        force_listen, dropped = self._force_listen, 0
        self._frames, self._text, self._force_listen = (), "", False

        def decode() -> list[Image]:
            return [intake.picture(frame, intake.MAX_FRAME_PIXELS) for frame in frames]

        pictures = await in_thread(decode) if frames else []
        due = max(arrival + 1, self._due + DEADLINE_STEP)
        is_promised = due <= time.monotonic() + MAX_LEAD_SECONDS
        if is_promised:
            self._due = due
        session.set_deadline(due - time.monotonic() if is_promised else None)
        try:
            await session.prefill(*pictures, *parts)
        except EncoderUnavailable:  # the call goes on by ear
            dropped = len(pictures)
            await session.prefill(*parts)
        usage, self._opening, views = self._opening, Usage(), session.views
        rows = session._session._native.rows
        unit_token = service.engine.model.tokenize("<unit>", special=True)[0]
        usage.count(rows[np.flatnonzero(rows == unit_token)[-1] :])

        async with aclosing(self._generate(session, force_listen)) as events:
            unit = await _advance(session, events, usage)
            usage.written = len(session.tokens)
            now = time.monotonic()
            service.metrics.unit_seconds.observe(now - arrival)
            service.metrics.missed_deadlines.inc(now > due)
            yield replace(unit, is_tail=False, views=views, dropped_frames=dropped)
            while unit.may_go_on:
                due += 1
                session.set_deadline(due - time.monotonic() if is_promised else None)
                unit = await _advance(session, events, Usage())
                yield unit

    async def _generate(
        self, session: AsyncSession, force_listen: bool
    ) -> AsyncGenerator[Event, None]:
        """One second's events. A turn that has used up its tokens is ended as a limit."""
        options = self._options
        left = (options.max_turn_tokens or NO_LIMIT) - self._turn_tokens
        # A second's first token, <|speak|>, is not said. Its own limit counts a closing one too.
        is_near = left + 2 < (options.sampling.max_unit_tokens or 0)
        is_cut = left <= 0 and not force_listen
        async for event in session.generate(
            force_listen=force_listen or is_cut, max_tokens=left + 1 if is_near else None
        ):
            if isinstance(event, Text):
                self._turn_tokens += len(event.tokens)
            elif isinstance(event, Listen | TurnEnd):
                self._turn_tokens = 0
            yield TurnEnd("limit") if is_cut and isinstance(event, TurnEnd) else event


async def _advance(session: AsyncSession, rest: AsyncGenerator[Event, None], usage: Usage) -> Unit:
    """Runs to the next speech, or to the end of the second."""
    events = []
    async for event in rest:
        events.append(event)
        if isinstance(event, Speech):
            usage.spoken = len(event.tokens)
            break
    session.set_deadline(None)  # so that nobody waits for a next step
    return Unit(events, usage, session.stats, session.context_length)
