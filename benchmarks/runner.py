"""Times whichever omni-cpp this process imports, one step at a time, for compare.py.

Each line of stdin names a step, and is answered by a line of JSON with the seconds of the stages
and units that it measured. Units and replies go through the API of 0.1.0, so that the same code
times every release.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np

import omni_cpp as omni
from omni_cpp import bench, profile

UNITS = ("listen_audio", "listen_video", "speak_video", "speak_audio")
STEPS = ("decoder", *UNITS, "first_audio")
DECODER_STAGES = ("prefill", "prefill_audio", "decode")
DECODE_PASSES = 5
# A round adds 100 tokens to each call, so that the middle one of a few finds about 1,000.
FIRST_TOKENS = 850
WARM_SPEECH_UNITS = 3  # after which the flow's caches are full


def as_if_sampled(session: omni.Session, tokens: list[int]) -> Iterator[omni.Event]:
    """Each text token pays for the pass that a drawn one would need, as all did before drafts."""
    if hasattr(omni.Sampling, "speculate"):
        return session._generate(force_tokens=tokens, as_if_sampled=True)
    return session.generate(force_tokens=tokens)


class Runner:
    def __init__(self, source: str, threads: int, saved_call: Path) -> None:
        random = np.random.default_rng(0)
        self.model = omni.Model.load(source, device="cpu", threads=threads)
        self.threads = threads
        self.passes = bench.Workload(self.model)
        self.sound = omni.Audio(random.normal(0, 0.1, 16_000).astype(np.float32))
        # A session keeps its last two pictures encoded, so three take turns.
        self.frames = cycle(map(omni.Image, random.integers(0, 256, (3, 448, 448, 3), np.uint8)))
        self.calls = {kind: self.open_call(saved_call) for kind in ("listen", "speak")}
        self.turns = self.model.session("streaming", speak=True, seed=0)
        self.ops: dict[str, list[profile.Record]] = {}

    def open_call(self, saved: Path) -> omni.Session:
        """Filling the KV cache takes a minute, so the call is saved for later runs."""
        with suppress(omni.Error):
            return self.model.resume(saved)
        sampling = omni.Sampling(force_listen_count=0)
        call = self.model.session("duplex", system="1" * FIRST_TOKENS, sampling=sampling, seed=0)
        self.unit(call, "listen_audio")
        call.save(saved)
        return call

    def step(self, name: str) -> dict[str, float]:
        if name in UNITS:
            return self.unit(self.calls[name.split("_")[0]], name)
        return getattr(self, name)()

    def warm_up(self) -> dict[str, float]:
        """Touches all the memory that the steps use, and notes the ops of a spoken second."""
        for name in ("first_audio", "listen_audio", *["speak_audio"] * WARM_SPEECH_UNITS):
            self.step(name)
        with profile.recording() as records:
            self.step("speak_video")
        for record in records:
            self.ops.setdefault(record.stage, []).append(record)
        return {}

    def floors(self) -> dict[str, float]:
        """The least that each stage could take, at this moment's ceilings."""
        ceilings = profile.Ceilings.measure(self.threads)
        return {stage: ceilings.floor(ops)[0] for stage, ops in self.ops.items()}

    def decoder(self) -> dict[str, float]:
        seconds = {}
        for stage in DECODER_STAGES:
            # The profiler reads the clock twice for each op, which is nothing beside a pass.
            with profile.recording() as self.ops[stage]:
                times = [self.passes.decoder_pass(stage)]
            if stage == "decode":
                times += [self.passes.decoder_pass(stage) for _ in range(DECODE_PASSES - 1)]
            seconds[stage] = median(times)
        return seconds

    def unit(self, call: omni.Session, name: str) -> dict[str, float]:
        speaks, sees = name.startswith("speak"), name.endswith("video")
        text = "<|speak|>1234<|chunk_eos|>" if speaks else "<|listen|>"
        tokens = self.model.tokenize(text, special=True).tolist()
        start = time.perf_counter()
        call.prefill(*([next(self.frames)] if sees else []), self.sound)
        list(as_if_sampled(call, tokens))
        seconds = time.perf_counter() - start
        stages = ["audio", *["vision"] * sees, *["tts", "flow", "vocoder"] * speaks]
        return {stage: call.stats.stages[stage] for stage in stages} | {name: seconds}

    def first_audio(self) -> dict[str, float]:
        """As in a call, all but the question's last second has been heard by its end."""
        words = self.model.tokenize("1" * 40).tolist()
        self.turns.prefill(self.sound, chunk=True)
        start = time.perf_counter()
        self.turns.prefill(self.sound, chunk=True, last=True)
        for event in as_if_sampled(self.turns, words):
            if isinstance(event, omni.Speech):
                return {"first_audio": time.perf_counter() - start}
        raise SystemExit("the reply made no speech to time")


def main() -> None:
    source, threads, saved_call = sys.argv[1:]
    runner = Runner(source, int(threads), Path(saved_call))
    print(json.dumps({"device": runner.model.device, "package": omni.__path__[0]}), flush=True)
    for line in sys.stdin:
        print(json.dumps(runner.step(line.strip())), flush=True)


if __name__ == "__main__":
    main()
