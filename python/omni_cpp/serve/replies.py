"""Answers a request: its media is encoded, it waits for a seat, and a session writes the reply."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omni_cpp._native import runtime
from omni_cpp.engine import Engine, Ticket
from omni_cpp.engine.scopes import Scope, scope_of
from omni_cpp.engine.tasks import from_thread, in_thread
from omni_cpp.events import Reasoning, Speech, Stats, Text, TurnEnd
from omni_cpp.parts import passages
from omni_cpp.serve.cache_scopes import Conversations, Fingerprint
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.metrics import Metrics
from omni_cpp.serve.prefix_cache import PrefixCache
from omni_cpp.serve.prompt import History, Prompt, sign_text
from omni_cpp.serve.request import Media, Request
from omni_cpp.serve.voices import Voices
from omni_cpp.session import Session
from omni_cpp.voice import Voice

DECODERS = 2  # of files, at once; they take cores that the scheduler does not own

_log = logging.getLogger("omni_cpp")


@dataclass
class Usage:
    """Tokens in and out. Those in are decoder rows."""

    text: int = 0
    audio: int = 0
    vision: int = 0
    cached: int = 0
    written: int = 0
    reasoning: int = 0  # among those written
    spoken: int = 0

    @property
    def read(self) -> int:
        return self.text + self.audio + self.vision

    def count(self, rows: NDArray[np.int64]) -> None:
        """A row's key is its token, or else negative: odd for a picture, and even for sound."""
        self.text += int((rows >= 0).sum())
        self.vision += int((rows[rows < 0] % 2).sum())
        self.audio += int((1 - rows[rows < 0] % 2).sum())

    def __add__(self, other: Usage) -> Usage:
        return Usage(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass
class Started:
    """The request has been accepted, and the model is at work."""


@dataclass
class Finished:
    """`reason` is "end", "limit" or "stop"."""

    text: str = ""
    reason: str = "end"
    usage: Usage = field(default_factory=Usage)
    stats: Stats | None = None
    context_length: int = 0

    @property
    def is_cut(self) -> bool:
        """Whether a limit ended the text or its speech."""
        return self.reason == "limit"


Progress = Started | Text | Reasoning | Speech | Finished


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.has_stopped = False

    def push(self, more: str) -> str:
        text = self.held + more
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            self.held, self.has_stopped = "", True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]


@dataclass
class _Job:
    request: Request
    voice: Voice | None
    history: History
    scope: Scope | None  # of its prefix, unless no request can continue it
    signature: str
    image_ids: bool
    caller: runtime.Caller


class Replies:
    def __init__(self, engine: Engine, voices: Voices, metrics: Metrics) -> None:
        self._engine, self._voices, self._metrics = engine, voices, metrics
        self._model, self._scheduler = engine.model, engine._scheduler
        self._admission, self._encoders = engine._admission, engine._encoders
        self._admission._make_room = lambda _: self.make_room()
        self.context = engine.chat_context
        self._kept = PrefixCache()
        self._conversations = Conversations()
        self.decoders = asyncio.Semaphore(DECODERS)

    def make_room(self) -> None:
        """Frees the cached prefixes whose memory has been given to a slot."""
        self._kept.trim(self._room())

    @contextmanager
    def ticket(self, speaks: bool) -> Iterator[Ticket]:
        """A place in the server, which may serve several requests in turn."""
        if speaks and not self._model._native.has_speech:
            raise Refusal("this is a text-only model, which cannot speak")
        try:
            with self._admission.enter("reply", self._memory(speaks)) as ticket:
                yield ticket
        finally:
            self.make_room()

    async def answer(self, request: Request) -> AsyncGenerator[Progress, None]:
        """`Started`, the reply's events, and `Finished`. Closing it stops the work."""
        with self.ticket(request.speak) as ticket:
            async with aclosing(self.answer_with(ticket, request)) as events:
                async for event in events:
                    yield event

    async def answer_with(self, ticket: Ticket, request: Request) -> AsyncGenerator[Progress, None]:
        arrival, fingerprint = time.monotonic(), None
        if request.is_chat and not request.cache_key:
            fingerprint = await in_thread(lambda: Fingerprint.of(request))
            scope = self._conversations.claim(fingerprint)
        else:
            scope = scope_of(request.cache_key)
        job = await self._prepare(request, scope)  # before the slot, so that it holds up nobody
        await ticket.wait()
        kept = self._kept.take(job.scope, job.signature, self._room())
        self.make_room()
        is_first = True
        async with aclosing(from_thread(self._run(job, kept), job.caller.leave)) as events:
            async for event in events:
                if is_first and not isinstance(event, Started):
                    self._metrics.first_event_seconds.observe(time.monotonic() - arrival)
                    is_first = False
                if isinstance(event, Finished):
                    self._record(secrets.token_hex(8), event.usage, time.monotonic() - arrival)
                    if fingerprint:
                        self._conversations.leave(fingerprint, event.text, scope)
                yield event

    def _context_of(self, request: Request) -> int:
        return min(self.context, request.max_context or self.context)

    def _memory(self, speaks: bool) -> int:
        return runtime.session_bytes(self._model._native, self.context, False, speaks)

    def _room(self) -> int:
        spare = max(0, self._admission.spare_memory) // self._memory(False)
        return min(spare, self._engine.limits.max_prefixes)

    async def _prepare(self, request: Request, scope: Scope) -> _Job:
        arrival = time.monotonic()
        chat_scope = scope if request.is_chat else None
        kinds = {p.kind for _, parts in request.messages for p in parts if isinstance(p, Media)}
        if kinds & {"audio", "samples"} and not self._engine.towers.hears:
            raise Refusal("this is a text-only model, which cannot hear")
        sight = await self._encoders.sight() if kinds & {"image", "video"} else None

        def decode() -> tuple[Voice | None, Prompt]:
            voice = clip = None
            if request.speak:
                voice = self._engine._voices.find(self._voices.find(request.voice), True, scope)
                clip = voice.audio if voice else self._model._default_voice.clip
            return voice, Prompt(request, sight, clip, self._context_of(request))

        if kinds:
            async with self.decoders:
                voice, prompt = await in_thread(decode)
        else:
            voice, prompt = await in_thread(decode)
        rows = await self._encoders.encode(prompt.jobs, chat_scope)
        if kinds:
            self._metrics.media_wait_seconds.observe(time.monotonic() - arrival)
        width = runtime.row_width(self._model._native)
        history = await in_thread(lambda: prompt.history(rows, width))
        image_ids = sight is not None and sight.image_ids and not request.has_video
        caller = runtime.Caller(self._scheduler)
        return _Job(request, voice, history, chat_scope, prompt.signature, image_ids, caller)

    def _record(self, name: str, usage: Usage, seconds: float) -> None:
        for kind in ("read", "cached", "written", "spoken"):
            self._metrics.tokens.labels(kind).inc(getattr(usage, kind))
        _log.info(
            "reply %s: read %d tokens (%d cached), wrote %d and spoke %d in %.2f s",
            *(name, usage.read, usage.cached, usage.written, usage.spoken, seconds),
        )

    # What follows runs in the reply's thread.

    def _open(self, job: _Job, kept: Session | None, speak: bool) -> Session:
        request = job.request
        return self._model._open(
            "chat",
            job.voice if speak else None,
            request.seed,
            caller=job.caller,
            reuse=kept,
            system=request.system,
            speak=speak,
            sampling=request.sampling,
            context=self._context_of(request),
            image_ids=job.image_ids,
            omni_mode=request.omni_mode or request.has_video,
        )

    def _run(self, job: _Job, kept: Session | None) -> Generator[Progress, None, None]:
        request, end = job.request, Finished()
        session = self._open(job, kept, request.speak)
        try:
            if request.read_aloud is None:
                yield from self._write(job, session, end)
            else:
                yield Started()
                end.text = request.read_aloud
            # A session speaks only a reply that it has finished, so one that was cut is read.
            if request.speak and (request.read_aloud is not None or end.reason == "stop"):
                yield from self._recite(session, end)
            end.stats, end.context_length = session.stats, session.context_length
        finally:
            idle = self._open(job, session, speak=False)  # which keeps nothing but its cache
            self._kept.put(idle, job.scope, job.signature, sign_text("assistant", end.text))
        yield end

    def _write(self, job: _Job, session: Session, end: Finished) -> Iterator[Progress]:
        request, usage, stops = job.request, end.usage, StopFilter(job.request.stop)
        for role, parts in job.history:
            session.prefill(*parts, role=role)
        events = session.generate(
            max_tokens=request.max_tokens, think=request.think, tts_template=request.tts_template
        )
        usage.count(session._native.rows)
        usage.cached = session._native.fed_rows
        yield Started()
        for event in events:
            if isinstance(event, Text):
                if text := stops.push(event.text):
                    end.text += text
                    yield Text(text, event.tokens)
                if stops.has_stopped:
                    end.reason = "stop"
                    break
            elif isinstance(event, Reasoning):
                usage.reasoning += len(event.tokens)
                yield event
            elif isinstance(event, Speech):
                usage.spoken += len(event.tokens)
                yield event
            elif isinstance(event, TurnEnd):
                end.reason = event.reason
        usage.written = len(session.tokens)
        if stops.held:
            end.text += stops.held
            yield Text(stops.held, [])

    def _recite(self, session: Session, end: Finished) -> Iterator[Progress]:
        for passage in filter(str.strip, passages(end.text)):
            for event in session._recite(passage):
                if isinstance(event, Speech):
                    end.usage.spoken += len(event.tokens)
                    yield event
                elif isinstance(event, TurnEnd) and event.reason == "limit":
                    end.reason = "limit"
