"""Simulates hours of a video call on `synthetic:tiny`. Linux only, for its memory figures."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

import omni_cpp as omni
from omni_cpp._native import probe

HOUR = 3600
REPORT_EVERY = 1800
# Every half minute ends with a spoken turn.
SCRIPT = ["<|listen|>"] * 27 + ["<|speak|>1234<|chunk_eos|>"] * 2 + ["<|speak|>5<|turn_eos|>"]
UNIT_ROWS = 13  # of a voice call, whose keys live longest
# The rows at which a window slides, and the rows that it leaves.
WINDOWS = {"default": (4096, 3584), "context": (320, 312), "basic, 4,000 to 3,987": (3999, 3987)}


def load() -> omni.Model:
    return omni.Model.load("synthetic:tiny", device="cpu", threads=1)


def live_second(
    model: omni.Model, call: omni.Session, second: int, gain: float = 1
) -> NDArray[np.float32]:
    random = np.random.default_rng(second)
    sound = omni.Audio(random.normal(0, 0.1 * gain, 16_000).astype(np.float32))
    call.prefill(omni.Image(random.integers(0, 256, (60, 80, 3), np.uint8)), sound)
    tokens = model.tokenize(SCRIPT[second % len(SCRIPT)], special=True).tolist()
    for _ in call.generate(force_tokens=tokens):
        pass
    return call.logits


def difference(got: NDArray[np.float32], want: NDArray[np.float32]) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def endure(seconds: int) -> None:
    model = load()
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
    """The first layer's keys depend only on token and position, so fresh ones show the wear."""
    print("| Window | Slides | Error of all keys | Of the oldest |\n| --- | ---: | ---: | ---: |")
    model, random = load(), np.random.default_rng(0)
    for name, (high, low) in WINDOWS.items():
        worn, fresh = (probe.Decoder(model._native, high + UNIT_ROWS) for _ in range(2))
        slides = 0
        for _ in range(seconds):
            worn.feed(random.integers(0, 256, UNIT_ROWS).tolist(), 0)
            if (length := len(worn.keys())) > high:
                worn.cut(0, length - low)
                slides += 1
        fresh.feed(worn.keys(), 0)
        got, want = (
            each.cache()[0, 0, :, : len(worn.keys())].astype(np.float32) for each in (worn, fresh)
        )
        oldest = difference(got[:, :UNIT_ROWS], want[:, :UNIT_ROWS])
        print(f"| {name} | {slides} | {difference(got, want):.1e} | {oldest:.1e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["endure", "wear"], help="three hours, or one of slides")
    if parser.parse_args().what == "endure":
        endure(3 * HOUR)
    else:
        wear(HOUR)


if __name__ == "__main__":
    main()
