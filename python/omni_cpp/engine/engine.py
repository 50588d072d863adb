"""One model, shared by many requests and calls."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from omni_cpp._native import runtime
from omni_cpp.engine.admission import KINDS, Admission, Kind, Ticket
from omni_cpp.engine.encoders import EncoderPool, RemoteEncoder
from omni_cpp.engine.limits import Limits, check_number
from omni_cpp.engine.session import AsyncSession
from omni_cpp.engine.towers import Towers
from omni_cpp.engine.voices import VoiceCache
from omni_cpp.errors import Error
from omni_cpp.media import Audio, Image
from omni_cpp.media.pcm import RATE
from omni_cpp.model import Model
from omni_cpp.options import choose
from omni_cpp.parts import Part
from omni_cpp.voice import Voice

MEMORY_SHARE = 0.85  # of what is free after loading; the rest is for scratch and for media

_log = logging.getLogger("omni_cpp")


@dataclass(frozen=True)
class EngineStatus:
    """What an engine is doing, and its totals since it was made. docs/engine.md has the fields."""

    state: str
    tickets: int
    running: dict[Kind, int]
    waiting: dict[Kind, int]
    load: float
    encodings: dict[str, int]
    encoder_failures: int
    seconds: dict[str, float]
    steps: dict[str, int]
    passes: dict[str, int]


class Engine:
    """Runs many replies and calls on one model, sharing passes over its weights.

    `limits` are the fields of `omni_cpp.engine.Limits`. `encoders` run the vision and audio towers
    elsewhere. An engine is safe from any thread and any event loop.
    """

    def __init__(
        self, model: Model, *, encoders: Sequence[RemoteEncoder] = (), **limits: Any
    ) -> None:
        if not isinstance(model, Model):
            raise Error(f"model cannot be a {type(model).__name__}; use omni.Model.load(...)")
        for name in limits:
            choose("a limit", name, {limit.name: limit for limit in fields(Limits)})
        self.model, self.limits = model, Limits(**limits)
        native, memory_gb = model._native, self.limits.memory_gb
        self._scheduler = runtime.Scheduler(native)
        self.towers = Towers(model, self._scheduler)
        memory = memory_gb * 1e9 if memory_gb else MEMORY_SHARE * runtime.free_bytes(native)
        self._admission = Admission(self.limits, int(memory), lambda _: None)
        width = runtime.row_width(native) if encoders else 0
        self._encoders = EncoderPool(self.towers, encoders, width, self.limits)
        self._voices = VoiceCache(model)
        self._measuring = threading.Lock()

    def session(
        self,
        mode: str = "chat",
        *,
        cache_key: str | None = None,
        ticket: Ticket | None = None,
        **options: Any,
    ) -> AsyncSession:
        """As `Model.session`, for `async with`. The session holds a slot until it is closed."""
        return AsyncSession(self, ticket, cache_key, _bind(Model.session, mode, **options))

    def ticket(self, kind: Kind = "reply", *, views: int = 0) -> Ticket:
        """Takes a place for a "reply" or a "call" before its input is known, or refuses at once.

        `views` is how many frames and slices a call is expected to send in each second.
        """
        is_call = choose("kind", kind, {"reply": False, "call": True})
        if is_call and not self.towers.hears:
            raise Error("this is a text-only model, which can only chat")
        memory = self._bytes(self.limits.call_context, True, True) if is_call else 0
        return self._admission.enter(kind, memory, views)

    def measure_calls(self, voice: Voice | None = None) -> None:
        """Plays three seconds of a call, to admit calls by their time. This also prepares `voice`.

        It blocks, and does its work once. The first duplex session calls it if nobody has.
        """
        model, costs, context = self.model, self._admission.costs, self.limits.call_context
        with self._measuring:
            if costs.listening:
                return
            random = np.random.default_rng(0)
            sound = Audio(random.normal(0, 0.1, RATE).astype(np.float32))
            frame = Image(random.integers(0, 256, (448, 448, 3), np.uint8))
            words = model.tokenize("<|speak|>1234<|chunk_eos|>", special=True).tolist()
            speaks = model._native.has_speech
            with model.session("duplex", speak=speaks, voice=voice, context=context) as call:

                def second(*parts: Part) -> dict[str, float]:
                    call.prefill(*parts)
                    list(call.generate(force_tokens=words))
                    return call.stats.stages

                second(sound)  # which has the system prompt and a short first window
                costs.observe(second(sound), views=0, spoke=True)
                if self.towers.sight:
                    costs.observe(second(frame, sound), views=1, spoke=True)
        _log.info(
            "on %s, a call takes up to %.2f GB, and a spoken second %.2f s, or %.2f s with video",
            *(model.device, self._bytes(context, True, True) / 1e9, costs.of(0), costs.of(1)),
        )

    async def check_encoders(self) -> None:
        """Raises if a remote encoder holds another model. One that is absent may come later."""
        await self._encoders.check()

    @property
    def chat_context(self) -> int:
        """The most tokens of one chat."""
        return self.limits.chat_context or self.model._native.chat_context

    @property
    def status(self) -> EngineStatus:
        admission = self._admission
        totals = dict(zip(runtime.STAGES, self._scheduler.totals, strict=True))
        return EngineStatus(
            state=admission.state,
            tickets=sum(len(admission.tickets[kind]) for kind in KINDS),
            running={kind: len(admission.running[kind]) for kind in KINDS},
            waiting={kind: len(admission.waiting[kind]) for kind in KINDS},
            load=admission.load,
            encodings=dict(self._encoders.encodings),
            encoder_failures=self._encoders.failures,
            seconds={stage: total.seconds for stage, total in totals.items()},
            steps={stage: total.steps for stage, total in totals.items()},
            passes={stage: total.passes for stage, total in totals.items()},
        )

    def drain(self) -> None:
        """Turns away newcomers and those who wait, with `EngineClosed`. Running work goes on."""
        self._admission.stop("draining")

    def close(self) -> None:
        """Also ends running work with `EngineClosed`, and empties the caches. The model stays."""
        self._admission.stop("closed")
        self._encoders.cache.clear()
        self._voices.clones.clear()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _context(self, asked: int | None, is_call: bool) -> int:
        """The engine's limit is the default, and a request may ask for more or less."""
        if asked is None:
            return self.limits.call_context if is_call else self.chat_context
        check_number("context", asked, is_whole=True, may_be_zero=False)
        return asked

    def _bytes(self, tokens: int, is_live: bool, speaks: bool) -> int:
        """What a session with this many tokens in its KV cache takes."""
        native = self.model._native
        hears, speaks = is_live and native.has_audio, bool(speaks) and native.has_speech
        return runtime.session_bytes(native, tokens, hears, speaks)


def _bind(method: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, Any]:
    """Every argument of a method of `Model` by its name, with the defaults filled in."""
    bound = inspect.signature(method).bind(None, *arguments, **options)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}
