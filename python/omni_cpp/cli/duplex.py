"""Play a video or a recording to the model as a live call, in which it listens or speaks."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from omni_cpp import Audio, DuplexDriver, Error, Image, Second, Speech, Video, Window
from omni_cpp.cli import common, signals
from omni_cpp.cli.speech_file import SpeechFile
from omni_cpp.examples import resolve
from omni_cpp.media.pcm import RATE

# After the input, the call ends when the model has listened this long, or at the limit.
PATIENCE_SECONDS = 10
TAIL_SECONDS = 60
AUDIBLE_PEAK = 0.003  # -50 dBFS
FORCED_UNITS = 3  # the default of `Sampling.force_listen_count`


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "input",
        help="a video or sound file, or - for stdin; example:question is a bundled spoken question",
    )
    parser.add_argument(
        "--window",
        choices=["off", "basic", "context"],
        help="OpenBMB's policies for what the model forgets; by default the oldest seconds leave "
        "when the context is full",
    )
    parser.add_argument(
        "--tail",
        type=int,
        metavar="SECONDS",
        help="after the input, wait up to this long in silence for the model to finish a turn "
        f"(default: {PATIENCE_SECONDS} for it to start one, and {TAIL_SECONDS} in all)",
    )
    common.add_conversation_flags(parser)
    common.add_model_flags(parser)


@dataclass
class Progress:
    """The call so far."""

    units: dict[int, Second] = field(default_factory=dict)  # by their time in the input
    input_seconds: int = 0
    tail_seconds: int = 0
    last_sound: int | None = None  # the input's last second that is not silent

    @property
    def latest(self) -> Second:
        return next(reversed(self.units.values()))

    @property
    def has_had_its_turn(self) -> bool:
        """Whether the model spoke after the input's last sound, and has finished."""
        last = self.input_seconds - 1 if self.last_sound is None else self.last_sound
        spoke = any(not unit.listen for time, unit in self.units.items() if time > last)
        return spoke and not self.latest.leaves_turn_open

    @property
    def forgotten_tokens(self) -> int:
        return sum(unit.forgot for unit in self.units.values())

    @property
    def real_time_factor(self) -> float:
        return fmean(map(_cost, self.units.values())) if self.units else 0.0


def run(options: Namespace) -> None:
    if options.tail is not None and options.tail < 0:
        raise Error(f"--tail is {options.tail}; use 0 or more seconds")
    path = resolve(options.input)
    video = common.read_video(path, options)
    speech = SpeechFile(options.speak)
    common.check_output(options.speak, path, *common.inputs(options))
    system, voice = common.system(options), common.voice(options)
    speak = options.speak is not None
    model = common.load_model(options, vision=video.has_picture, speech=speak)
    progress = Progress()
    try:
        with (
            speech,
            model.session(
                "duplex",
                system=system,
                speak=speak,
                voice=voice,
                sampling=common.sampling(options),
                window=Window(options.window) if options.window else None,
                context=options.context,
                max_slices=options.max_slices,
                seed=options.seed,
            ) as session,
        ):
            driver = DuplexDriver(session)
            for time, parts in enumerate(_seconds(video, options.tail, progress)):
                if parts:
                    driver.mailbox.post(*parts)
                    events = driver.step()
                    progress.units[time] = driver.second  # now, since a signal may cut it short
                    for event in events:
                        if isinstance(event, Speech):
                            speech.add(event.samples)
                    if not options.json:
                        _show(time, driver.second.text)
                speech.fill_to(time + 1)
    except (KeyboardInterrupt, signals.Terminated):
        if options.json:  # which has not shown a word yet
            with suppress(OSError):
                _print_result(progress, model.device, "stopped", None)
        raise
    _report(progress, model.device, options)


def _seconds(
    video: Video, tail: int | None, progress: Progress
) -> Iterator[tuple[Image | Audio, ...]]:
    """The input, and then its last frame in silence until the model has had its turn."""
    frame: list[Image] = []
    for second, parts in enumerate(video.seconds()):
        frame = [part for part in parts if isinstance(part, Image)][:1] or frame
        progress.input_seconds = second + 1
        sounds = [part.samples for part in parts if isinstance(part, Audio)]
        if any(np.abs(samples).max() > AUDIBLE_PEAK for samples in sounds):
            progress.last_sound = second
        yield parts
    patience, limit = (PATIENCE_SECONDS, TAIL_SECONDS) if tail is None else (tail, tail)
    listened = 0
    for _ in range(limit):
        if progress.has_had_its_turn or listened == patience:
            return
        progress.tail_seconds += 1
        yield (*frame, Audio(np.zeros(RATE, np.float32)))
        listened += progress.latest.listen


def _show(time: int, text: str) -> None:
    if text:
        words = common.harmless(text) if sys.stdout.isatty() else text
        print(f"[{_clock(time)}] {words}", flush=True)


def _cost(unit: Second) -> float:
    """Seconds of computing."""
    return unit.stats.total if unit.stats else 0


def _clock(second: int) -> str:
    return f"{second // 60}:{second % 60:02}"


def _report(progress: Progress, device: str, options: Namespace) -> None:
    outcome, notice = _judge(progress, options)
    if outcome == "spoke" and options.speak is None:
        outcome, notice = "text_only", "no speech was made; add --speak reply.wav to hear the model"
    if options.json:
        _print_result(progress, device, outcome, notice)
    else:
        tail = f" and {progress.tail_seconds} s of silence" if progress.tail_seconds else ""
        length = f"{progress.input_seconds} s of input{tail}"
        common.tell(f"{length} on {device}, at {progress.real_time_factor:.2f} s for each")
        if slides := [time for time, unit in progress.units.items() if unit.forgot]:
            common.tell(
                f"omni-cpp: from {_clock(slides[0])} on, the model forgot the call's oldest "
                f"{progress.forgotten_tokens:,} tokens; --context and --window decide what it keeps"
            )
    if notice and not (options.json and outcome == "text_only"):  # which a script has asked for
        common.tell(f"omni-cpp: {notice}")


def _judge(progress: Progress, options: Namespace) -> tuple[str, str | None]:
    """The call's outcome and, unless the model spoke and finished, its cause and cure."""
    units = progress.units.values()
    more_time = f"give it time with --tail {2 * progress.tail_seconds + 20}"
    forced = FORCED_UNITS if options.force_listen_count is None else options.force_listen_count
    if units and progress.latest.leaves_turn_open:
        return "cut", f"the call ended with the model in the middle of its turn; {more_time}"
    if cuts := [time for time, unit in progress.units.items() if unit.reason == "limit"]:
        cause = f"the model's speech ran on, and was cut at a limit at {_clock(cuts[0])}"
        return "cut", f"{cause}; try another --seed"
    if any(unit.text.strip() for unit in units):
        if options.speak is None or any(unit.speech_seconds for unit in units):
            return "spoke", None
        return "empty_turn", "no speech was made: the model's words gave no sound; try again"
    if not all(unit.listen for unit in units):
        return "empty_turn", "no speech was made: the model took a turn without words; try again"
    if len(units) <= forced:
        cause = f"the call ended within its first {forced} s, in which the model must listen"
        return "too_short", f"no speech was made: {cause}; {more_time}"
    if progress.last_sound is None:
        cause = "the input is silent, and the model chose to listen throughout"
        return "silent_input", f"no speech was made: {cause}; give a file in which someone speaks"
    cure = "ask it a question, or try again" if options.tail is None else more_time
    return "listened", f"no speech was made: the model chose to listen throughout; {cure}"


def _print_result(progress: Progress, device: str, outcome: str, notice: str | None) -> None:
    units = progress.units.values()
    common.print_json(
        {
            "text": "".join(unit.text for unit in units),
            "outcome": outcome,
            "notice": notice,
            "input_seconds": progress.input_seconds,
            "tail_seconds": progress.tail_seconds,
            "speech_seconds": round(sum(unit.speech_seconds for unit in units), 3),
            "forgotten_tokens": progress.forgotten_tokens,
            "device": device,
            "real_time_factor": progress.real_time_factor,
            "units": [_describe(time, unit) for time, unit in progress.units.items()],
        }
    )


def _describe(time: int, unit: Second) -> dict[str, object]:
    return {
        "second": time,
        "listen": unit.listen,
        "text": unit.text,
        "end_of_turn": unit.reason is not None,
        "reason": unit.reason,
        "forgot": unit.forgot,
        "speech_seconds": unit.speech_seconds,
        "tokens": unit.tokens,
        "seconds": _cost(unit),
    }
