"""Times `synthetic:full`, its peers and an earlier release in turn, and prints the ratios.

It needs the extra `trained`. Ours and the release each hold about 8 GB of memory, llama.cpp and its
fork take 5 GB in turn, and each peer of the encoders holds 1 to 3 GB.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import chart
import rivals
import runner

from omni_cpp import bench
from omni_cpp._native import runtime
from omni_cpp.models import ALL_PARTS, cache, locate

MEASURES = (*bench.STAGES, *runner.UNITS, "first_audio")
PEERS = ("llama.cpp", "onnx-int8", "onnx-float32", "pytorch")
# A peer whose first run takes this many times the best peer's is not run again for that stage.
OUTPACED = 2
SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


class Times(defaultdict[str, list[float]]):
    """Every time that was taken of each measure, in seconds."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, seconds: dict[str, float]) -> None:
        for name, each in seconds.items():
            self[name].append(each)

    def ms(self, name: str) -> float:
        return 1000 * median(self[name])

    def spread(self, name: str) -> float:
        return (max(self[name]) - min(self[name])) / median(self[name])


class Installation:
    """One omni-cpp with its model loaded, in a process that runs runner.py."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.times = Times()
        self.about = self._answer()

    def ask(self, step: str) -> dict[str, float]:
        time.sleep(SETTLE_SECONDS)
        if self._process.poll() is None:  # if it has ended, its missing answer says so
            print(step, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise SystemExit(f"runner.py ended with status {self._process.wait()}; is memory short?")


@contextmanager
def start(
    options: argparse.Namespace, threads: int, release: Path | None = None
) -> Iterator[Installation]:
    name = f"{options.model.removeprefix('synthetic:')}-{'release' if release else 'current'}"
    command = [sys.executable, runner.__file__, options.model, str(threads)]
    with subprocess.Popen(
        [*command, options.cache / f"{name}.session"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | ({"PYTHONPATH": str(release)} if release else {}),
    ) as process:
        installation = Installation(process)
        package = Path(installation.about["package"])
        if release and not package.parent.samefile(release):
            raise SystemExit(f"{package} was imported in place of the release in {release}")
        yield installation


def make_peers(options: argparse.Namespace) -> Iterator[rivals.Peer]:
    """They load what they need when they first run."""
    location, threads = locate(options.model, None, ALL_PARTS), options.threads
    assert location.decoder
    files = rivals.Decoders(location.decoder, options.cache)
    if options.ik_llama:
        yield rivals.IkLlamaCpp(options.ik_llama, files, threads)
    if "llama.cpp" not in options.without:
        yield rivals.LlamaCpp(files, threads)
    for kind in ("int8", "float32"):
        if f"onnx-{kind}" not in options.without:
            yield rivals.OnnxRuntime(kind, options.cache, threads)
    if "pytorch" not in options.without:
        yield rivals.PyTorch(threads)


def run_peer(peer: rivals.Peer) -> dict[str, float]:
    time.sleep(SETTLE_SECONDS)
    return {stage: seconds for stage, seconds in peer.run().items() if stage in peer.stages}


def qualify(peers: list[rivals.Peer]) -> dict[str, Times]:
    """Runs each peer once, which warms it up. That run counts only where the peer drops out."""
    results, best = {peer.name: Times() for peer in peers}, dict[str, float]()
    firsts = []
    for peer in peers:
        tell(f"warming up {peer.name}")
        firsts.append((peer, run_peer(peer)))
        for stage, seconds in firsts[-1][1].items():
            best[stage] = min(seconds, best.get(stage, seconds))
        for earlier, first in firsts:
            for stage in [each for each in earlier.stages if first[each] > OUTPACED * best[each]]:
                results[earlier.name].add({stage: first[stage]})
                earlier.drop(stage)
    return results


def race(options: argparse.Namespace) -> None:
    peers = list(make_peers(options))
    theirs, floors = qualify(peers), Times()
    with ExitStack() as stack:
        sides = []
        for release in [None, options.release] if options.release else [None]:
            tell(f"warming up {release or 'omni-cpp'}")
            sides.append(stack.enter_context(start(options, options.threads, release)))
            sides[-1].ask("warm_up")
        for number in range(options.rounds):
            tell(f"round {number + 1} of {options.rounds}")
            for step in runner.STEPS:
                for side in sides:
                    side.times.add(side.ask(step))
            floors.add(sides[0].ask("floors"))
            for peer in peers:
                theirs[peer.name].add(run_peer(peer))

    ours, *release = (side.times for side in sides)
    print(f"{sides[0].about['device']}, medians of {options.rounds} rounds\n")
    bars = leads(ours, theirs)
    report(ours, floors, release, {bar.stage: bar for bar in bars})
    if theirs:
        report_peers(theirs)
    if options.chart and bars:
        options.chart.write_text(chart.draw(bars), "utf-8")


def leads(ours: Times, theirs: dict[str, Times]) -> list[chart.Bar]:
    """Over the best peer, for each stage that has one."""
    bars = []
    for stage in bench.STAGES:
        if found := [(times.ms(stage), name) for name, times in theirs.items() if stage in times]:
            ms, name = min(found)
            bars.append(chart.Bar(stage, ms / ours.ms(stage), name))
    return bars


def report(ours: Times, floors: Times, release: list[Times], bars: dict[str, chart.Bar]) -> None:
    header = ["Ours, ms", "Spread", "Share of the ceiling", "Best peer, ms", "Ratio"]
    rows = {}
    for name in MEASURES:
        ms, bar = ours.ms(name), bars.get(name)
        row = rows[name] = [f"{ms:,.0f}", f"{ours.spread(name):.0%}"]
        row.append(f"{floors.ms(name) / ms:.0%}" if name in floors else "")
        row += [f"{bar.ratio * ms:,.0f} ({bar.peer})", f"{bar.ratio:.2f}"] if bar else ["", ""]
        for old in release:
            row += [f"{old.ms(name):,.0f}", f"{old.ms(name) / ms:.2f}"]
    print_table(header + ["The release, ms", "Ratio"] * len(release), rows)


def report_peers(theirs: dict[str, Times]) -> None:
    def cell(times: Times, stage: str) -> str:
        if stage not in times:
            return ""
        return f"{times.ms(stage):,.0f}" + (" (one run)" if len(times[stage]) == 1 else "")

    rows = {stage: [cell(times, stage) for times in theirs.values()] for stage in bench.STAGES}
    print()
    print_table([f"{name}, ms" for name in theirs], {k: row for k, row in rows.items() if any(row)})


def scale(options: argparse.Namespace) -> None:
    """Ours alone on 1, 2, 4 and so on threads. One model is loaded at a time."""
    counts = sorted({min(2**n, options.threads) for n in range(options.threads.bit_length() + 1)})
    results = []
    for threads in counts:
        tell(f"threads: {threads}")
        with start(options, threads) as side:
            side.ask("warm_up")
            for step in runner.STEPS * options.rounds:
                side.times.add(side.ask(step))
        results.append(side.times)
    print(f"{side.about['device']}, medians of {options.rounds} rounds, in ms\n")
    rows = {
        name: [
            f"{each.ms(name):,.0f} ({results[0].ms(name) / each.ms(name):.2f}×)" for each in results
        ]
        for name in MEASURES
    }
    print_table([f"Threads: {count}" for count in counts], rows)


def prepare(options: argparse.Namespace) -> None:
    for peer in make_peers(options):
        peer.prepare()
    for release in {None, options.release}:
        with start(options, options.threads, release):
            pass


def print_table(header: list[str], rows: dict[str, list[str]]) -> None:
    lines = [["Work", *header], ["---", *["---:"] * len(header)]]
    for line in lines + [[f"`{name}`", *row] for name, row in rows.items()]:
        print(f"| {' | '.join(line)} |")


def tell(message: str) -> None:
    print(time.strftime("%X"), message, file=sys.stderr, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=runtime.usable_cores())
    add("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    add("--ik-llama", type=Path, metavar="BUILD", help="a build of ik_llama.cpp, to race too")
    add("--release", type=Path, metavar="FOLDER", help="holds an earlier omni_cpp, to race too")
    add("--chart", type=Path, metavar="OUT.svg")
    add("--model", choices=["synthetic:full", "synthetic:tiny"], default="synthetic:full")
    add(
        "--cache",
        type=Path,
        default=cache.cache_folder() / "benchmarks",
        help="keeps the peers' files and the filled calls, 5 GB in all (default: %(default)s)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prepare", action="store_true", help="fill the cache, and time nothing")
    add("--scaling", action="store_true", help="time ours alone, from 1 thread up to --threads")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if options.release and not (options.release / "omni_cpp").is_dir():
        parser.error(f"{options.release} has no omni_cpp; fill it with pip install --target")
    return options


def main() -> None:
    options = parse_options()
    options.cache.mkdir(parents=True, exist_ok=True)
    (prepare if options.prepare else scale if options.scaling else race)(options)


if __name__ == "__main__":
    main()
