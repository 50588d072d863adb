"""A live call: its input is gathered into units of a second, and each has a deadline."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from omni_cpp._native import runtime
from omni_cpp.events import Event, Listen, Speech, Stats, Text, TurnEnd
from omni_cpp.media import Audio, Image
from omni_cpp.media.pcm import NO_SAMPLES, RATE, Resampler, Samples
from omni_cpp.options import Sampling
from omni_cpp.parts import Part
from omni_cpp.serve import intake
from omni_cpp.serve.admission import Ticket
from omni_cpp.serve.cache_scopes import scope_of
from omni_cpp.serve.encoders.pool import NoEncoder
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.prompt import Views
from omni_cpp.serve.replies import Usage
from omni_cpp.serve.request import NO_LIMIT, CacheKey, Media, VoiceChoice
from omni_cpp.serve.tasks import in_thread
from omni_cpp.session import Session

if TYPE_CHECKING:
    from omni_cpp.serve.service import Service

MAX_MESSAGE_SECONDS = 30
MAX_UNIT_CHARACTERS = 1000  # of typed text, which is read within the second's deadline
# A caller who sends faster than it could speak gets later and later deadlines, and past this lead
# none. They move a little slower than the clock, so that a lead wears off.
MAX_LEAD_SECONDS = 4
DEADLINE_STEP = 0.9
RECENT_UNITS = 5  # a call is promised the most views of these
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
    cache_key: CacheKey | None = None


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
        self._caller = runtime.Caller(service.scheduler)
        self._session: Session | None = None
        self._resampler = Resampler(options.rate)
        self._due = -math.inf
        self._recent_views = deque([ticket.views], RECENT_UNITS)
        self._opening = Usage()  # the system prompt, which the first unit accounts for
        self._events: Iterator[Event] = iter(())  # of the second under way
        self._turn_tokens = 0  # of text, in the turn that the model is speaking
        # What waits for the next unit.
        self._samples = NO_SAMPLES if options.rate == RATE else np.zeros(_RESAMPLER_DELAY, "f4")
        self._frames: Sequence[Media] = ()
        self._text = ""
        self._force_listen = False

    async def open(self) -> None:
        service, voice = self._service, self._options.voice
        if self._options.speak and (voice.shown or voice.spoken):
            self._ticket.memory += service.voice_memory
        service.replies.make_room()
        await in_thread(self._open, self._caller.leave)

    def close(self) -> None:
        if self._session:
            self._session.close()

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
        service = self._service
        try:
            pictures, views = await self._look() if self._frames else ([], 0)
        except NoEncoder:  # the call goes on by ear
            pictures, views = [], 0
        parts: list[Part] = [*pictures, Audio(second), *filter(None, [self._text])]
        force_listen, dropped = self._force_listen, len(self._frames) - len(pictures)
        self._frames, self._text, self._force_listen = (), "", False

        due = max(arrival + 1, self._due + DEADLINE_STEP)
        is_promised = due <= time.monotonic() + MAX_LEAD_SECONDS
        is_promised = is_promised and service.admission.widen(self._ticket, views)
        if is_promised:
            self._due = due
            self._recent_views.append(views)
            self._ticket.views = max(self._recent_views)
        self._caller.set_deadline(due - time.monotonic() if is_promised else None)
        unit = await in_thread(lambda: self._step(parts, force_listen), self._caller.leave)

        now = time.monotonic()
        service.metrics.unit_seconds.observe(now - arrival)
        service.metrics.missed_deadlines.inc(now > due)
        service.admission.costs.observe(unit.stats.stages, views, unit.usage.spoken > 0)
        service.admission.admit()
        yield replace(unit, is_tail=False, views=views, dropped_frames=dropped)
        while unit.may_go_on:
            due += 1
            self._caller.set_deadline(due - time.monotonic() if is_promised else None)
            unit = await in_thread(lambda: self._advance(Usage()), self._caller.leave)
            yield unit

    async def _look(self) -> tuple[list[Part], int]:
        """The frames, and their number of views. Only a server without the tower sends them out."""
        encoders, arrival = self._service.encoders, time.monotonic()
        sight = await encoders.sight(is_live=True)

        def decode() -> list[Image]:
            return [intake.picture(frame, intake.MAX_FRAME_PIXELS) for frame in self._frames]

        images = await in_thread(decode)
        if encoders.towers.sight:
            plans = (sight.plan(image, image.max_slices or 1) for image in images)
            return list(images), sum(1 + plan.columns * plan.rows for plan in plans)
        cut = await in_thread(lambda: [Views.cut(image, 1, sight) for image in images])
        jobs = [job for views in cut for job in views.jobs]
        rows = iter(await encoders.encode(jobs, None, is_live=True))
        self._service.metrics.media_wait_seconds.observe(time.monotonic() - arrival)
        return [views.part(rows) for views in cut], len(jobs)

    # What follows runs in a thread.

    def _open(self) -> None:
        service, options = self._service, self._options
        context = service.settings.call_context
        self._session = service.model._open(
            "duplex",
            service.voices.find(options.voice, options.speak, scope_of(options.cache_key)),
            options.seed,
            caller=self._caller,
            system=options.system,
            speak=options.speak,
            sampling=options.sampling,
            context=min(context, options.max_context or context),
        )
        # Without a deadline, so that a long prompt delays no call that is under way.
        self._session._native.catch_up()
        self._opening.count(self._session._native.rows)

    def _step(self, parts: list[Part], force_listen: bool) -> Unit:
        session = self._session
        assert session
        usage, self._opening = self._opening, Usage()
        session.prefill(*parts)
        rows = session._native.rows
        usage.count(rows[np.flatnonzero(rows == self._service.unit_token)[-1] :])
        self._events = self._generate(session, force_listen)
        unit = self._advance(usage)
        unit.usage.written = len(session.tokens)
        return unit

    def _advance(self, usage: Usage) -> Unit:
        """Runs to the next speech, or to the end of the second."""
        session, events = self._session, []
        assert session
        for event in self._events:
            events.append(event)
            if isinstance(event, Speech):
                usage.spoken = len(event.tokens)
                break
        self._caller.set_deadline(None)  # so that nobody waits for a next step
        return Unit(events, usage, session.stats, session.context_length)

    def _generate(self, session: Session, force_listen: bool) -> Iterator[Event]:
        """One second's events. A turn that has used up its tokens is ended as a limit."""
        options = self._options
        left = (options.max_turn_tokens or NO_LIMIT) - self._turn_tokens
        # A second's first token, <|speak|>, is not said. Its own limit counts a closing one too.
        is_near = left + 2 < (options.sampling.max_unit_tokens or 0)
        is_cut = left <= 0 and not force_listen
        for event in session.generate(
            force_listen=force_listen or is_cut, max_tokens=left + 1 if is_near else None
        ):
            if isinstance(event, Text):
                self._turn_tokens += len(event.tokens)
            elif isinstance(event, Listen | TurnEnd):
                self._turn_tokens = 0
            yield TurnEnd("limit") if is_cut and isinstance(event, TurnEnd) else event
