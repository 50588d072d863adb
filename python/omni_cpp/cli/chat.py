"""Ask about text, pictures, sound or video, and get text and speech back."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial

from omni_cpp import Audio, Error, Event, Image, Reasoning, Text, Video
from omni_cpp.cli import common
from omni_cpp.parts import Part


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="the text, which follows any media")
    for kind in ("image", "audio", "video"):
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_tagged, kind),
            metavar="FILE",
            help="may be repeated; files keep their order",
        )
    parser.add_argument("--think", action="store_true", help="reason first, on stderr")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: 4096")
    common.add_conversation_flags(parser)
    common.add_model_flags(parser)


def run(options: Namespace) -> None:
    parts = [_read(kind, path, options) for kind, path in options.media]
    parts += [options.prompt] if options.prompt else []
    if not parts:
        raise Error("there is nothing to answer; give a prompt, or --image, --audio or --video")
    common.check_output(options.speak, *(path for _, path in options.media))
    voice = common.voice(options)
    speak = options.speak is not None
    model = common.load_model(
        options,
        vision=any(isinstance(part, Image | Video) for part in parts),
        audio=speak or any(isinstance(part, Audio | Video) for part in parts),
        speech=speak,
    )
    reply = model.chat(
        parts,
        system=options.system,
        speak=speak,
        voice=voice,
        sampling=common.sampling(options),
        max_tokens=options.max_tokens,
        max_slices=options.max_slices,
        think=options.think,
        context=options.context,
        seed=options.seed,
        on_event=None if options.json else _show,
    )
    if options.json:
        names = ("text", "reasoning", "tokens", "speech_tokens", "reason")
        result = {name: getattr(reply, name) for name in names}
        common.print_json(result | {"stats": asdict(reply.stats)})
    else:
        print()
    if speak:
        reply.save(options.speak)
    if reply.reason == "limit":
        common.tell("omni-cpp: the reply stopped at a limit; see --max-tokens and --context")


def _tagged(kind: str, path: str) -> tuple[str, str]:
    return kind, path


def _read(kind: str, path: str, options: Namespace) -> Part:
    if kind == "video":
        return Video(path, options.fps, options.stack_frames)
    return Image(path) if kind == "image" else Audio(path)


def _show(event: Event) -> None:
    if isinstance(event, Text | Reasoning):
        file = sys.stdout if isinstance(event, Text) else sys.stderr
        print(event.text, end="", file=file, flush=True)
