"""Times each stage, and whole seconds of a duplex call. Tokens are forced, so any weights serve."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from omni_cpp._native import probe, runtime
from omni_cpp.events import Stats
from omni_cpp.media import Audio, Image
from omni_cpp.model import Model
from omni_cpp.options import Sampling

VIDEO_ROWS = 79  # a unit's pass: its markers, a frame and a second of sound
AUDIO_ROWS = 13
CACHED_ROWS = 1000
WARM_SPEECH_UNITS = 3  # after which the flow's caches are full


def run(model: Model, threads: int, repeats: int, tell: Callable[[str], object]) -> dict[str, Any]:
    """Medians in milliseconds. `tell` hears what is being measured."""
    tell("the decoder")
    stages = _time_decoder(model, repeats)
    units = _time_units(model, repeats, tell)
    speaking = units["speak_video"]
    for name in ("vision", "audio", "tts", "flow", "vocoder"):
        stages[name] = [unit.stages[name] for unit in speaking]
    order = ("vision", "audio", "prefill", "prefill_audio", "decode", "tts", "flow", "vocoder")
    return {
        "device": model.device,
        "threads": threads,
        "read_gb_per_s": round(runtime.measure_ceilings(threads)[0] / 1e9, 1),
        "stages": {name: _summary(stages[name]) for name in order},
        "units": {name: _summary([unit.total for unit in each]) for name, each in units.items()},
    }


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"ms": round(1000 * median(seconds), 3)}


def _time_decoder(model: Model, repeats: int) -> dict[str, list[float]]:
    decoder = probe.Decoder(model._native, 2 * VIDEO_ROWS)

    def feed(rows: int, *, afresh: bool) -> float:
        if afresh:
            decoder.clear()
        start = time.perf_counter()
        decoder.feed(range(rows), 0)
        return time.perf_counter() - start

    feed(VIDEO_ROWS, afresh=True)
    return {
        "prefill": [feed(VIDEO_ROWS, afresh=True) for _ in range(repeats)],
        "prefill_audio": [feed(AUDIO_ROWS, afresh=True) for _ in range(repeats)],
        "decode": [feed(1, afresh=False) for _ in range(min(4 * repeats, VIDEO_ROWS))],
    }


def _time_units(
    model: Model, repeats: int, tell: Callable[[str], object]
) -> dict[str, list[Stats]]:
    random = np.random.default_rng(0)
    frame = Image(random.integers(0, 256, (448, 448, 3), np.uint8))
    sound = Audio(random.normal(0, 0.1, 16_000).astype(np.float32))
    listen = model.tokenize("<|listen|>", special=True).tolist()
    speak = model.tokenize("<|speak|>1234<|chunk_eos|>", special=True).tolist()
    sampling = Sampling(force_listen_count=0)

    # Each digit is a token. The units that follow bring the cache to about CACHED_ROWS.
    system = "1" * max(0, CACHED_ROWS - VIDEO_ROWS * repeats)
    with model.session("duplex", system=system, sampling=sampling, seed=0) as call:

        def unit(parts: tuple[Image | Audio, ...], tokens: list[int]) -> Stats:
            call.prefill(*parts)
            for _ in call.generate(force_tokens=tokens):
                pass
            return call.stats

        tell("filling the context")
        unit((frame, sound), listen)
        tell("listening")
        units = {
            "listen_audio": [unit((sound,), listen) for _ in range(repeats)],
            "listen_video": [unit((frame, sound), listen) for _ in range(repeats)],
        }
        tell("speaking")
        for _ in range(WARM_SPEECH_UNITS):
            unit((sound,), speak)
        return units | {"speak_video": [unit((frame, sound), speak) for _ in range(repeats)]}
