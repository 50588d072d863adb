"""One model and all that shares it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from omni_cpp._native import runtime
from omni_cpp.media import Audio, Image
from omni_cpp.media.pcm import RATE
from omni_cpp.model import Model
from omni_cpp.parts import Part
from omni_cpp.serve.admission import Admission
from omni_cpp.serve.cache_scopes import scope_of
from omni_cpp.serve.encoders.pool import Encoders
from omni_cpp.serve.encoders.towers import Towers
from omni_cpp.serve.encoders.workers import HttpWorker, Worker
from omni_cpp.serve.metrics import Metrics
from omni_cpp.serve.replies import Replies
from omni_cpp.serve.request import VoiceChoice
from omni_cpp.serve.settings import Settings
from omni_cpp.serve.voices import Voices, load_voices

MEMORY_SHARE = 0.85  # of what is free after loading; the rest is for scratch and for media

_log = logging.getLogger("omni_cpp")


class Host:
    """What both roles have."""

    def __init__(self, settings: Settings, **parts: bool) -> None:
        self.settings = settings
        self.model = Model.load(settings.model, **{**settings.load, **parts})
        self.scheduler = runtime.Scheduler(self.model._native)
        self.towers = Towers(self.model, self.scheduler, settings.load.get("precision", "fast"))
        free = MEMORY_SHARE * runtime.free_bytes(self.model._native)
        memory = free if settings.memory_gb is None else settings.memory_gb * 1e9
        self.admission = Admission(settings, int(memory))
        self.metrics = Metrics(self.scheduler, self.admission)
        self.is_closing = asyncio.Event()  # the time for draining is over

    async def start(self) -> None:
        """What needs the event loop, before the first request."""

    async def drain(self) -> None:
        """Takes no more work, and gives what is under way some time to end."""
        self.admission.drain()
        end = time.monotonic() + self.settings.drain_seconds
        while not (self.admission.is_empty or self.is_closing.is_set()) and time.monotonic() < end:
            await asyncio.sleep(0.05)
        self.is_closing.set()


def encoder_host(settings: Settings) -> Host:
    return Host(settings, decoder=False, speech=False)


class Service(Host):
    """Holds conversations. `workers` replace those that the settings name."""

    def __init__(self, settings: Settings, workers: Sequence[Worker] = ()) -> None:
        named = load_voices(settings.voices)  # a bad folder is reported before the model loads
        super().__init__(settings, vision=not settings.language_only)
        model, native = self.model, self.model._native
        workers = workers or [HttpWorker(url, settings.api_key) for url in settings.encoder]
        is_local = Path(settings.model).expanduser().exists()
        self.name = Path(settings.model).resolve().name if is_local else settings.model
        self.started_at = int(time.time())
        self.takes_calls = native.has_audio
        self.voices = Voices(model, named)
        width = runtime.row_width(native)
        self.encoders = Encoders(self.towers, workers, width, settings, self.metrics)
        self.replies = Replies(
            model,
            self.scheduler,
            self.admission,
            self.encoders,
            self.voices,
            self.metrics,
            settings,
        )
        if self.takes_calls:
            self._measure_calls()

    async def start(self) -> None:
        await self.encoders.check_workers()

    @cached_property
    def unit_token(self) -> int:
        return int(self.model.tokenize("<unit>", special=True)[0])

    @property
    def call_memory(self) -> int:
        return runtime.session_bytes(self.model._native, self.settings.call_context, True, True)

    @property
    def voice_memory(self) -> int:
        """A prepared voice is smaller than what a session needs for speaking."""
        return runtime.session_bytes(self.model._native, 0, False, True)

    def _measure_calls(self) -> None:
        """Plays a few seconds of a call, which also prepares the default voice."""
        model, costs = self.model, self.admission.costs
        random = np.random.default_rng(0)
        sound = Audio(random.normal(0, 0.1, RATE).astype(np.float32))
        frames = [Image(random.integers(0, 256, (448, 448, 3), np.uint8))]
        words = model.tokenize("<|speak|>1234<|chunk_eos|>", special=True).tolist()
        voice = self.voices.find(VoiceChoice(), speaks=True, scope=scope_of(None))
        context = self.settings.call_context
        with model.session("duplex", voice=voice, context=context, seed=0) as call:

            def unit(*parts: Part) -> dict[str, float]:
                call.prefill(*parts)
                list(call.generate(force_tokens=words))
                return call.stats.stages

            unit(sound)  # which has the system prompt and a short first window
            costs.observe(unit(sound), views=0, spoke=True)
            if self.towers.sight:
                costs.observe(unit(*frames, sound), views=1, spoke=True)
        _log.info(
            "on %s, a call takes up to %.2f GB, and a spoken second %.2f s, or %.2f s with video",
            *(model.device, self.call_memory / 1e9, costs.of(0), costs.of(1)),
        )
