"""A duplex call in OpenBMB's protocol: `input.append` goes to the driver, and deltas come back."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from omni_cpp import (
    AsyncDuplexDriver,
    Event,
    Forgot,
    Image,
    Listen,
    Mailbox,
    Speech,
    Text,
    TurnEnd,
    Usage,
)
from omni_cpp.engine import AsyncSession, Ticket, in_thread
from omni_cpp.serve import intake
from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.metrics import Metrics
from omni_cpp.serve.protocols.openbmb.messages import (
    REASONS,
    CallAppend,
    Payload,
    new_id,
    write_audio,
    write_metrics,
    write_usage,
)
from omni_cpp.serve.request import Media, to_seed
from omni_cpp.serve.service import Service

MAX_MESSAGE_SECONDS = 30
MAX_UNIT_CHARACTERS = 1000  # of typed text, which is read within the second's deadline

Delta = dict[str, Any]


async def session_for(service: Service, ticket: Ticket, payload: Payload) -> AsyncSession:
    context = service.settings.call_context
    return service.engine.session(
        "duplex",
        ticket=ticket,
        cache_key=payload.cache_key(),
        voice=await in_thread(lambda: service.voices.find(payload.voice_choice())),
        seed=to_seed(payload.config.seed),
        system=payload.system or None,
        speak=payload.may_speak,
        sampling=payload.config.sampling(),
        context=min(context, payload.config.max_kv_tokens or context),
    )


class RealtimeCall:
    """`usage` and `seconds` count what has been answered."""

    def __init__(self, session: AsyncSession, payload: Payload, metrics: Metrics) -> None:
        self.usage, self.seconds = Usage(), 0
        self._session, self._payload, self._metrics = session, payload, metrics
        self._driver = AsyncDuplexDriver(
            session,
            Mailbox(payload.config.sample_rate),
            max_turn_tokens=payload.config.max_tokens,
        )
        self._frames: Sequence[Media] = ()  # not decoded until it is clear that none replace them
        self._turn_id: str | None = None  # while the model speaks
        # Only a second's first delta reports these, so those of its tails wait for the next.
        self._unreported, self._forgotten = Usage(), 0

    async def answer(self, append: CallAppend, arrival: float) -> AsyncGenerator[Delta, None]:
        """The deltas of each second that `append` completes."""
        mailbox = self._driver.mailbox
        self._post(append, arrival)
        while mailbox.waiting_seconds:
            if self._frames:
                mailbox.post(*await in_thread(self._take_frames))
            events: list[Event] = []
            is_tail = False
            # A turn's last second may say several, and each must play while the next is made.
            async with aclosing(self._driver.step()) as second:
                async for event in second:
                    events.append(event)
                    if isinstance(event, Speech):
                        for delta in self._report(events, is_tail, arrival):
                            yield delta
                        events, is_tail = [], True
            for delta in self._report(events, is_tail, arrival):
                yield delta

    def _post(self, append: CallAppend, arrival: float) -> None:
        mailbox, given = self._driver.mailbox, append.input
        if given.audio is None and not given.text:
            raise Refusal("input.audio: Field required", param="input.audio")
        self._frames = append.frames(self._payload) or self._frames
        if given.audio is not None:
            sound = Media("samples", given.audio, "input.audio")
            rate = self._payload.config.sample_rate
            samples = intake.raw_samples(sound, MAX_MESSAGE_SECONDS, rate)
            mailbox.post(samples, arrival=arrival)
        mailbox.post(given.text)
        if len(mailbox.text) > MAX_UNIT_CHARACTERS:
            raise Refusal(f"input.text: send at most {MAX_UNIT_CHARACTERS:,} characters a second")
        if given.force_listen or given.hints.force_listen:
            mailbox.force_listen()

    def _take_frames(self) -> list[Image]:
        frames, self._frames = self._frames, ()
        return [intake.picture(frame, intake.MAX_FRAME_PIXELS) for frame in frames]

    def _report(self, events: list[Event], is_tail: bool, arrival: float) -> list[Delta]:
        """`events` run up to a piece of speech, or to the end of the second."""
        session, second = self._session, self._driver.second
        spoken = sum(len(each.tokens) for each in events if isinstance(each, Speech))
        usage = replace(Usage() if is_tail else session.usage, speech_tokens=spoken)
        self.usage += usage
        self._unreported += usage
        self._forgotten += sum(event.tokens for event in events if isinstance(event, Forgot))

        waited = time.monotonic() - arrival
        metrics = write_metrics(session.stats, usage, session.context_length, waited)
        metrics["vision_slices"] = 0 if is_tail else session.views
        deltas = [delta | {"metrics": metrics} for delta in self._deltas(events, is_tail)]
        if not is_tail:
            self._metrics.unit_seconds.observe(second.latency)
            self._metrics.missed_deadlines.inc(second.lateness > 0)
            deltas[0] |= {
                "usage": write_usage(self.usage),
                "chunk_usage": write_usage(self._unreported),
                "chunk_index": self.seconds,
                "dropped_frames": second.dropped_frames or None,
                "forgot_tokens": self._forgotten or None,
            }
            self.seconds += 1
            self._unreported, self._forgotten = Usage(), 0
        return deltas

    def _deltas(self, events: list[Event], is_tail: bool) -> list[Delta]:
        """At least one for each second, so that a client can count on an answer to it."""
        listens = Listen() in events
        endings = [event.reason for event in events if isinstance(event, TurnEnd)]
        deltas: list[Delta] = []
        if not listens:
            self._turn_id = self._turn_id or new_id("resp")
            text = "".join(event.text for event in events if isinstance(event, Text))
            pieces = [event.samples for event in events if isinstance(event, Speech)]
            if text or not (pieces or endings or is_tail):
                deltas.append({"kind": "text", "text": text})
            deltas += ({"kind": "audio", "audio": write_audio(piece)} for piece in pieces)
        turn_id = self._turn_id
        if listens or endings:
            deltas.append({"kind": "listen"})
            if turn_id:  # OpenBMB's SDK takes a `text` here to mean that a turn has ended
                reason = REASONS[endings[-1] if endings else "end"]
                deltas[-1] |= {"text": "", "reason": reason, "interrupted": reason == "interrupted"}
            self._turn_id = None
        return [delta | {"response_id": turn_id} for delta in deltas]
