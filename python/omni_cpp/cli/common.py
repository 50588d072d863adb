"""The flags that several commands share."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from omni_cpp import Error, Model, Sampling, Voice
from omni_cpp.sources import OFFICIAL


def add_model_flags(parser: ArgumentParser, default: str = OFFICIAL) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        default=default,
        help="a GGUF folder or decoder, a checkpoint, a Hub repository, synthetic:tiny or "
        "synthetic:full (default: %(default)s)",
    )
    group.add_argument("--quant", help="which of several decoders (default: Q4_K_M)")
    group.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    group.add_argument("--threads", type=int, help="default: all that this process may use")
    group.add_argument("--precision", choices=["fast", "exact"], default="fast")
    group.add_argument("--cache", choices=["auto", "8-bit"], default="auto", help="the decoder's")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_conversation_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--speak", metavar="OUT.wav", help="write the model's speech here")
    parser.add_argument("--voice", metavar="FILE", help="a saved voice")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument("--context", type=int, metavar="ROWS", help="the most that the model holds")
    parser.add_argument("--max-slices", type=int, metavar="N", help="for each picture")
    parser.add_argument("--fps", type=float, default=1, help="frames taken from a video's second")
    parser.add_argument(
        "--stack-frames", type=int, default=1, metavar="N", help="add N - 1 frames as one picture"
    )
    group = parser.add_argument_group("sampling", "Each defaults to the mode's own setting.")
    group.add_argument("--seed", type=int, help="makes the run repeatable")
    for field in fields(Sampling):
        kind = {"float": float, "int": int, "str": str}[str(field.type).split()[0]]
        group.add_argument(f"--{field.name.replace('_', '-')}", type=kind, metavar="X")


def load_model(options: Namespace, **parts: bool) -> Model:
    return Model.load(
        options.model,
        quant=options.quant,
        device=options.device,
        threads=options.threads,
        precision=options.precision,
        cache=options.cache,
        **parts,
    )


def sampling(options: Namespace) -> Sampling:
    return Sampling(**{field.name: getattr(options, field.name) for field in fields(Sampling)})


def voice(options: Namespace) -> Voice | None:
    return Voice.load(options.voice) if options.voice else None


def check_output(path: str | None, *inputs: str) -> None:
    """Refuses now what would otherwise fail, or destroy an input, after all the work."""
    if path is None:
        return
    target = Path(path)
    if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
        raise Error(f"{path}: cannot write there; choose a file in a folder that exists")
    if target.exists() and any(os.path.exists(each) and target.samefile(each) for each in inputs):
        raise Error(f"{path}: it is also an input; choose another file for the output")


def print_json(result: object) -> None:
    print(json.dumps(result))


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
