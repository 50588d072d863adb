"""Times a duplex second of `synthetic:full` as the cache grows, with each type of cache."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import omni_cpp as omni
from omni_cpp import bench, profile
from omni_cpp._native import runtime

ROWS = (1000, 4000, 8000)
SPARE_ROWS = 1000  # so that no window slides
REPEATS = 3


def load(cache: str) -> bench.Workload:
    return bench.Workload(omni.Model.load("synthetic:full", device="cpu", cache=cache))


def fill(folder: Path) -> None:
    """Saves one call at each length."""
    work = load("auto")
    with work.open_call(ROWS[0], ROWS[-1] + SPARE_ROWS) as call:
        for rows in ROWS:
            if rows > call.context_length:
                call.prefill("1" * (rows - call.context_length))
                work.unit(call, "listen_audio")
            call.save(folder / f"{rows}.session")


def measure(work: bench.Workload, call: omni.Session) -> str:
    def unit(name: str) -> float:
        return 1000 * median(work.unit(call, name).total for _ in range(REPEATS))

    listening = unit("listen_audio")
    for _ in range(bench.WARM_SPEECH_UNITS):
        work.unit(call, "speak_audio")
    with profile.recording() as records:
        speaking = unit("speak_video")
    attention = [each for each in records if (each.stage, each.op) == ("decode", "attend")]
    rate = median(each.bytes / each.seconds for each in attention)
    ceiling = profile.Ceilings.measure(runtime.usable_cores()).read
    return f"{listening:,.0f} | {speaking:,.0f} | {rate / 1e9:.0f} of {ceiling / 1e9:.0f}"


def slowest_mode_switch(call: omni.Session) -> float:
    seconds = []
    for mode in ("chat", "streaming", "duplex"):
        start = time.perf_counter()
        call.set_mode(mode)
        seconds.append(time.perf_counter() - start)
    return max(seconds)


def report(folder: Path, cache: str) -> None:
    work = load(cache)
    for rows in ROWS:
        with work.model.resume(folder / f"{rows}.session") as call:
            figures = measure(work, call)
            switch = 1000 * slowest_mode_switch(call)
        print(f"| {rows:,} | `{cache}` | {figures} | {switch:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=Path, help="keeps the filled calls here for the next run")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        folder = options.calls or Path(temporary)
        if not (folder / f"{ROWS[-1]}.session").exists():
            folder.mkdir(exist_ok=True)
            fill(folder)
        print("| Rows | Cache | `listen_audio` | `speak_video` | Attention, GB/s | `set_mode` |")
        print("| ---: | --- | ---: | ---: | ---: | ---: |")
        for cache in ("auto", "8-bit"):
            report(folder, cache)


if __name__ == "__main__":
    main()
