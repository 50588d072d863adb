"""Measure each stage, and whole seconds of a call, on this machine."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from typing import Any

from omni_cpp import Error, bench, profile
from omni_cpp._native import runtime
from omni_cpp.cli import common
from omni_cpp.files import replacing
from omni_cpp.models import cache
from omni_cpp.models.sources import SYNTHETIC

SHOWN_OPS = 25


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--repeats", type=int, default=5, help="how many runs each median is taken from"
    )
    parser.add_argument(
        "--profile",
        nargs="?",
        const="omni-trace.json",
        metavar="TRACE.json",
        help="list the CPU's ops in a speaking second, and write a trace that Perfetto opens "
        "(default: %(const)s)",
    )
    common.add_model_flags(parser, default="synthetic:full")


def run(options: Namespace) -> None:
    if options.repeats < 1:
        raise Error(f"--repeats is {options.repeats}; use at least 1")
    common.check_output(options.profile, *common.inputs(options))
    # Weights that mean nothing are built for this run alone, unless they were there before it.
    is_synthetic = options.model.startswith(SYNTHETIC)
    with cache.leaving_no_trace_of(options.model) if is_synthetic else nullcontext():
        result, records = bench.run(
            common.load_model(options),
            options.threads or runtime.usable_cores(),
            options.repeats,
            lambda what: common.tell(f"timing {what}"),
        )
    if options.profile and not records:
        common.tell("only ops on the CPU are profiled, and there were none")
    if options.profile:
        result["ops"] = profile.totals(records)
        with replacing(options.profile) as file:
            file.write(json.dumps(profile.trace(records)).encode())
        common.tell(f"wrote {options.profile}")
    if options.json:
        common.print_json(result)
    else:
        _print(result)


def _print(result: dict[str, Any]) -> None:
    print(f"{result['device']}; the CPU reads memory at {result['read_gb_per_s']} GB/s\n")
    for name, stage in result["stages"].items():
        print(f"{name:<14}{stage['ms']:>10.1f} ms{_rate(stage)}")
    print()
    for name, unit in (result["units"] | {"forced_text": result["forced_text"]}).items():
        print(f"{name:<14}{unit['ms']:>10.1f} ms    decoder passes: {unit['decoder_passes']}")
    print(f"{'first_audio':<14}{result['first_audio']['ms']:>10.1f} ms")
    text, sound, sooner = (f"{ms:.0f} ms" if ms else "none" for ms in result["reply"].values())
    print(f"\nA new session's reply: first text {text}, first audio {sound}", end=" ")
    print(f"({sooner} with --first-window {bench.SHORT_WINDOW})")
    for call, kind in (("voice", "audio"), ("video", "video")):
        if result["live"][f"speak_{kind}"]:
            print(f"A {call} call is live.")
        elif result["live"][f"listen_{kind}"]:
            print(f"A {call} call is live while the model listens, and lags while it speaks.")
        else:
            print(f"A {call} call is not live; take turns in the streaming mode.")
    if result.get("ops"):
        print(f"\n{'stage':<9}{'op':<28}{'calls':>7}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>7}")
        row = "{stage:<9}{op:<28}{calls:>7}{ms:>9.1f}{gflop_per_s:>9.0f}{gb_per_s:>7.1f}"
        print(*(row.format(**op) for op in result["ops"][:SHOWN_OPS]), sep="\n")


def _rate(stage: dict[str, Any]) -> str:
    if "bound" not in stage:
        return ""
    memory = stage["bound"] == "memory"
    rate = f"{stage['gb_per_s']:.1f} GB/s   " if memory else f"{stage['gflop_per_s']:.0f} GFLOP/s"
    return f"{rate:>16}{stage['share']:>6.0%} of the {stage['bound']} ceiling"
