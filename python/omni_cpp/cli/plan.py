"""Count the tokens and the memory that media will take, without loading any weights."""

from __future__ import annotations

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from typing import Any

from omni_cpp import Error, Plan, Voice, plan
from omni_cpp.cli import common
from omni_cpp.planning import TARGETS, minicpm, qwen
from omni_cpp.planning.result import InputPlan, Memory, Size

SHOWN_SPANS = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="pictures, sounds and videos")
    parser.add_argument(
        "--for", dest="target", choices=TARGETS, default=minicpm.NAME, help="default: %(default)s"
    )
    parser.add_argument(
        "--duration",
        type=float,
        metavar="SECONDS",
        help="plan for a video or a sound of this length",
    )
    parser.add_argument(
        "--size", type=_size, metavar="WxH", help="plan for a video or a picture of this size"
    )
    parser.add_argument(
        "--audio-samples", type=int, metavar="N", help="plan for a sound of N samples at 16 kHz"
    )
    parser.add_argument(
        "--start", type=float, default=0, metavar="SECONDS", help="where to start in each file"
    )
    parser.add_argument("--end", type=float, metavar="SECONDS", help="where to stop in each file")
    parser.add_argument("--track", help="which sound track: a number from 0, or a language")
    parser.add_argument(
        "--fit", type=int, metavar="TOKENS", help="propose options that fit this many tokens"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")

    add = parser.add_argument_group(minicpm.NAME, argument_default=SUPPRESS).add_argument
    add("--mode", choices=minicpm.CONTEXTS, help="default: chat")
    add("--prompt", metavar="TEXT", help="the text that follows the media")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--speak", action="store_true", help="the reply is spoken, as it always is in duplex")
    add("--voice", metavar="FILE", help="a saved voice")
    add("--fps", type=float, help="frames taken from each second of a video")
    add("--stack-frames", type=int, metavar="N", help="add N - 1 frames as one picture")
    add("--max-frames", type=int, metavar="N", help="the most frames, spread evenly over a video")
    add("--max-slices", type=int, metavar="N", help="the most slices of each picture")
    add("--context", type=int, metavar="TOKENS", help="the context length")
    add(
        "-m",
        "--model",
        default=None,
        help="whose sizes and vocabulary to use (default: the published sizes)",
    )
    add("--quant", default=None, help="which of several decoders (default: Q4_K_M)")
    add("--precision", choices=["fast", "exact"], help="default: fast")
    add("--speech-precision", choices=["fast", "exact"], help="default: as --precision")
    add("--cache", choices=["auto", "8-bit"], help="the KV cache's precision (default: auto)")

    add = parser.add_argument_group(qwen.NAME, argument_default=SUPPRESS).add_argument
    for field in fields(qwen.Options):
        flag = _flag(field.name)
        if field.type == "bool":
            add(flag, action="store_true", help="interleave each video with its sound")
        elif field.default is None:
            add(flag, type=float, metavar="X", help="cut each sound here (default: no cut)")
        else:
            kind = int if field.type == "int" else float
            add(flag, type=kind, metavar="N", help=f"default: {field.default}")


def run(options: Namespace) -> None:
    given: dict[str, Any] = {}
    for target, kind in TARGETS.items():
        for name in (field.name for field in fields(kind) if hasattr(options, field.name)):
            if target != options.target:
                raise Error(f"{_flag(name)} is a flag of --for {target}; add that, or leave it out")
            given[name] = Voice.load(options.voice) if name == "voice" else getattr(options, name)
    shared: tuple[str, ...] = (
        "target",
        "duration",
        "size",
        "audio_samples",
        "fit",
        "model",
        "quant",
    )
    shared += ("start", "end", "track")
    result = plan(*options.files, **{name: getattr(options, name) for name in shared}, **given)
    if options.json:
        common.print_json(result.to_dict())
    else:
        print(*_describe(result), sep="\n")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _size(text: str) -> Size:
    if not (found := re.fullmatch(r"\s*(\d{1,9})\s*[xX×*]\s*(\d{1,9})\s*", text)):
        raise ArgumentTypeError(f"{text!r} is not a width and a height, such as 1280x720")
    return int(found[1]), int(found[2])


def _describe(result: Plan) -> list[str]:
    lines = [line for each in result.inputs for line in _describe_input(each)]
    lines += ["", "Time line"]
    spans = [
        f"  {span.start:8.2f} to {span.end:8.2f} s  {span.kind:<6}{span.tokens:>8,}"
        + (f"  {result.inputs[span.input].name}" if len(result.inputs) > 1 else "")
        for span in result.timeline
    ]
    if len(spans) > SHOWN_SPANS:
        spans[SHOWN_SPANS - 3 : -2] = [f"  ... {len(spans) - SHOWN_SPANS + 1:,} more; see --json"]
    kinds = {kind: getattr(result, f"{kind}_tokens") for kind in ("video", "image", "audio")}
    shares = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    rest = "special tokens and text" if result.context else "special tokens"
    lines += [*spans, "", f"Media    {result.media_tokens:,} tokens ({shares or 'none'})"]
    lines.append(f"Total    {result.total_tokens:,} tokens, with {rest}")
    if result.slides_after:
        listening, speaking = result.slides_after.values()
        lines.append(
            f"Window   slides after {listening:,} s listening, or about {speaking:,} s speaking"
        )
    if result.memory:
        lines += _describe_memory(result.memory, result.context or 0)
    if result.fit:
        flags = " ".join(f"{_flag(name)} {value:.10g}" for name, value in result.fit.items())
        lines.append(f"To fit   {flags} gives {result.fit_tokens:,} tokens")
    return lines + [f"Note     {note}" for note in result.notes]


def _describe_input(each: InputPlan) -> list[str]:
    facts = [_by(each.size)] if each.size else []
    facts += [] if each.duration is None else [f"{each.duration:.2f} s"]
    lines = [f"{each.name}: {', '.join(facts)}"]
    if each.resized:
        seen = f"{each.frames:,} frames" if each.frames != 1 else "1 frame"
        seen = f"{seen if each.kind == 'video' else 'resized'} at {_by(each.resized)}"
        if each.slices and each.slice_size:
            seen += f", and {_by(each.slices)} slices of {_by(each.slice_size)}"
        if each.grid_thw:
            seen += f", grid {list(each.grid_thw)}"
        lines.append(f"  {seen}: {each.visual_tokens:,} tokens")
    if each.audio_tokens or not each.size:
        lines.append(f"  sound: {each.audio_tokens:,} tokens")
    return lines


def _describe_memory(memory: Memory, context: int) -> list[str]:
    parts = [
        f"{getattr(memory, name) / 1e9:.2f} {name}"
        for name in ("weights", "working", "cache", "state")
        if getattr(memory, name)
    ]
    return [
        f"KV cache {memory.cache / 1e6:,.0f} MB for a full context of {context:,} tokens",
        f"Memory   {memory.total / 1e9:.2f} GB on a CPU ({', '.join(parts)})",
    ]


def _by(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
