"""Simulates hours of a video call on `synthetic:tiny`. Linux only, for its memory figures."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

import omni_cpp as omni

HOUR = 3600
REPORT_EVERY = 1800
# Every half minute ends with a spoken turn.
SCRIPT = ["<|listen|>"] * 27 + ["<|speak|>1234<|chunk_eos|>"] * 2 + ["<|speak|>5<|turn_eos|>"]
WINDOWS = {
    "default": None,
    "context": omni.Window("context"),  # slides every second
    "basic, 4,000 to 3,980": omni.Window("basic", high=4000, low=3980),  # 150 slides for each key
}


def load(precision: str) -> omni.Model:
    return omni.Model.load("synthetic:tiny", device="cpu", threads=1, precision=precision)


def live_second(
    model: omni.Model, call: omni.Session, second: int, *, video: bool = True, gain: float = 1
) -> NDArray[np.float32]:
    random = np.random.default_rng(second)
    sound = omni.Audio(random.normal(0, 0.1 * gain, 16_000).astype(np.float32))
    frames = [omni.Image(random.integers(0, 256, (60, 80, 3), np.uint8))] if video else []
    call.prefill(*frames, sound)
    tokens = model.tokenize(SCRIPT[second % len(SCRIPT)], special=True).tolist()
    for _ in call.generate(force_tokens=tokens):
        pass
    return call.logits


def difference(got: NDArray[np.float32], want: NDArray[np.float32]) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def endure(seconds: int) -> None:
    model = load("fast")
    call = model.session("duplex", seed=0)
    print(
        "| Minute | Processor ms for a second | Resident MB | Rows |\n| ---: | ---: | ---: | ---: |"
    )
    with TemporaryDirectory() as folder:
        start = time.process_time()
        for second in range(seconds):
            if second == seconds - 60:
                call.save(Path(folder) / "call")
            logits = live_second(model, call, second)
            if (second + 1) % REPORT_EVERY == 0:
                cost = 1000 * (time.process_time() - start) / REPORT_EVERY
                print(f"| {(second + 1) // 60} | {cost:.1f} | {resident_megabytes():.0f} |", end="")
                print(f" {call.context_length} |", flush=True)
                start = time.process_time()
        for name, gain in (("the same sound", 1), ("softer sound", 0.1)):
            with model.resume(Path(folder) / "call") as again:
                for second in range(seconds - 60, seconds):
                    other = live_second(model, again, second, gain=gain)
            print(
                f"The last minute with {name} moves the logits by {difference(other, logits):.1e}"
            )


def wear(seconds: int) -> None:
    """Compares a 16-bit cache with a float32 one, in voice calls, whose rows live longest."""
    print(
        "| Window | Logit error before any slide | In the last 5 minutes |\n| --- | ---: | ---: |"
    )
    models = load("fast"), load("exact")
    for name, window in WINDOWS.items():
        calls = [model.session("duplex", window=window, speak=False, seed=0) for model in models]
        errors = []
        for second in range(seconds):
            pairs = zip(models, calls, strict=True)
            errors.append(difference(*(live_second(*each, second, video=False) for each in pairs)))
        print(f"| {name} | {mean(errors[4:24]):.2e} | {mean(errors[-300:]):.2e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["endure", "wear"], help="three hours, or one of slides")
    if parser.parse_args().what == "endure":
        endure(3 * HOUR)
    else:
        wear(HOUR)


if __name__ == "__main__":
    main()
