"""Measure each stage, and whole seconds of a call, on this machine."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from omni_cpp import Error, bench
from omni_cpp._native import runtime
from omni_cpp.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=5, help="runs behind each median")
    common.add_model_flags(parser, default="synthetic:full")


def run(options: Namespace) -> None:
    if options.repeats < 1:
        raise Error(f"--repeats is {options.repeats}; use at least 1")
    model = common.load_model(options)
    threads = options.threads or runtime.usable_cores()
    result = bench.run(model, threads, options.repeats, lambda what: common.tell(f"timing {what}"))
    if options.json:
        common.print_json(result)
        return
    print(f"{result['device']}; memory reads at {result['read_gb_per_s']} GB/s\n")
    for name, stage in result["stages"].items():
        print(f"{name:<14}{stage['ms']:>10.1f} ms")
    print()
    for name, unit in result["units"].items():
        verdict = "live" if unit["ms"] < 1000 else "slower than real time"
        print(f"{name:<14}{unit['ms']:>10.1f} ms  {verdict}")
