"""MiniCPM-o 4.5's prompts: the runtime lays them out, from the sizes of their parts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from omni_cpp._native import media, planning, runtime
from omni_cpp.errors import Error
from omni_cpp.media import limits, schedule
from omni_cpp.media.pcm import RATE
from omni_cpp.media.shrink import stack_cell
from omni_cpp.media.timeline import SLACK_SECONDS
from omni_cpp.media.video import MIN_LAST_SAMPLES
from omni_cpp.options import choose, decide_exact, fill, utf8
from omni_cpp.planning.extent import Extent, check_number
from omni_cpp.planning.result import InputPlan, Memory, Plan, Size, Span
from omni_cpp.planning.sizes import SIGHT, ModelSizes
from omni_cpp.voice import Voice

NAME = "minicpm-o-4.5"
CONTEXTS = planning.CONTEXTS
SPOKEN_ROWS = 5  # <|speak|> and about four tokens, in a second of speech
WORKING_BYTES = 500_000_000  # scratch and the interpreter; docs/planning.md has the measurement


@dataclass(frozen=True, kw_only=True)
class Options:
    mode: str = "chat"
    prompt: str | None = None
    system: str | None = None
    speak: bool | None = None
    voice: Voice | None = None
    fps: float | None = None
    stack_frames: int | None = None
    max_frames: int | None = None
    max_slices: int | None = None
    context: int | None = None
    precision: str = "fast"
    speech_precision: str | None = None
    cache: str = "auto"

    def __post_init__(self) -> None:
        choose("mode", self.mode, CONTEXTS)
        decide_exact(self.precision, self.speech_precision)
        choose("cache", self.cache, dict.fromkeys(["auto", "8-bit"]))
        ranges = {"stack_frames": limits.MAX_STACK_FRAMES, "max_slices": 64, "context": 1 << 20}
        for name, most in (ranges | {"max_frames": limits.MAX_FRAMES}).items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, most)
        if self.fps is not None:
            check_number("fps", self.fps, 0.00001, limits.MAX_FPS, whole=False)
        if not all(isinstance(each, str | None) for each in (self.prompt, self.system)):
            raise Error("prompt and system must be text")
        if not isinstance(self.voice, Voice | None):
            raise Error("voice must be an omni.Voice; use omni.Voice.load(path)")

    @property
    def speaks(self) -> bool:
        return self.mode == "duplex" if self.speak is None else self.speak

    def schedule_of(self, extent: Extent) -> schedule.Schedule:
        """These options override a `Video`'s own."""
        own = extent.schedule
        return schedule.Schedule(
            self.fps or own.fps,
            self.stack_frames or own.stack_frames,
            self.max_frames or own.max_frames,
        )


@dataclass(frozen=True)
class _Part:
    """A picture, if it has a `size`, or else a sound, from `inputs[input]`."""

    input: int
    start: float
    end: float
    size: Size | None = None
    samples: int = 0
    is_stack: bool = False


class Planner:
    def __init__(self, extents: Sequence[Extent], options: Options, sizes: ModelSizes) -> None:
        self._extents, self._options, self._sizes = extents, options, sizes
        self._plan = Plan(NAME, context=options.context or CONTEXTS[options.mode])
        for each in extents:
            duration = None if each.kind == "image" else each.duration
            self._plan.inputs.append(InputPlan(each.name, each.kind, each.size, duration))
        clip = sizes.clip_samples
        if options.voice:
            clip = len(options.voice.audio.samples) if options.voice.audio else None
        settings = {"system": options.system, "max_slices": options.max_slices}
        self._layout = sizes.layout()
        self._layout.set_session(
            fill(runtime.SessionOptions(), speak=options.speaks, **settings), clip
        )

    def plan(self) -> Plan:
        options, plan = self._options, self._plan
        if options.mode == "chat":
            self._chat()
        else:
            self._duplex()
        plan.memory = self._memory()
        if (options.prompt or options.system) and not self._sizes.tokenizer:
            plan.notes.append("the text's tokens are estimated; name a model to count them")
        return plan

    def _sized(self, part: _Part) -> tuple[int, int, int | None] | int:
        return (*part.size, self._extents[part.input].max_slices) if part.size else part.samples

    def _record(self, parts: Sequence[_Part], placements: Sequence[planning.Placement]) -> None:
        for part, placed in zip(parts, placements, strict=True):
            shown, cut, kind = self._plan.inputs[part.input], placed.slices, "audio"
            if cut is None:
                shown.audio_tokens += placed.rows
            else:
                shown.visual_tokens += placed.rows
                kind = "stack" if part.is_stack else shown.kind
            if cut and not part.is_stack:
                shown.frames += 1
                shown.resized = cut.overview
                if cut.rows:
                    shown.slices, shown.slice_size = (cut.columns, cut.rows), cut.slice
            self._plan.timeline.append(Span(part.input, kind, part.start, part.end, placed.rows))

    def _shot(self, index: int, shot: schedule.Shot) -> list[_Part]:
        """A frame, and its stack if the track lasts long enough to have one."""
        extent = self._extents[index]
        parts = [_Part(index, shot.time, shot.time, extent.size)]
        times = [time for time in shot.stacked if time + 1e-6 < extent.picture_end]
        if times and extent.size:
            size = media.stack_size(stack_cell(extent.size, len(shot.stacked)), len(times))
            parts.append(_Part(index, times[0], times[-1], size, is_stack=True))
        return parts

    def _chat_parts(self, index: int, extent: Extent) -> Iterator[_Part]:
        """As `Video.parts` gives them."""
        if extent.kind != "video" or not extent.size:
            yield _Part(index, 0, extent.duration, extent.size, extent.samples or 0)
            return
        shots = self._options.schedule_of(extent).chat_shots(extent.duration)
        for shot, length in zip(shots, schedule.span_lengths(shots, extent.duration), strict=True):
            frame, *stack = self._shot(index, shot)
            yield frame
            if extent.samples is not None:
                padded = max(length, MIN_LAST_SAMPLES) if shot is shots[-1] else length
                yield _Part(index, shot.time, shot.time + length / RATE, samples=padded)
            yield from stack

    def _chat(self) -> None:
        prompt, plan = self._options.prompt, self._plan
        parts = [part for pair in enumerate(self._extents) for part in self._chat_parts(*pair)]
        counted = self._layout.chat(
            [*map(self._sized, parts), *([utf8(prompt)] if prompt else [])],
            any(extent.kind == "video" for extent in self._extents),
        )
        self._record(parts, counted.placements[-len(parts) :])  # a voice's clip comes first
        plan.total_tokens = self._sizes.count_tokens(counted)
        if plan.context and plan.total_tokens >= plan.context:
            plan.notes.append(
                f"the prompt leaves no room for a reply in a context of {plan.context:,} tokens"
            )

    def _units(self) -> Iterator[list[_Part]]:
        """As `Video.seconds` gives them."""
        (extent,) = self._extents
        shots = self._options.schedule_of(extent).live_shots(extent.duration)
        shot = next(shots)
        padding = SLACK_SECONDS if extent.size else 0
        outlasts = extent.sound_end > extent.picture_end + padding
        for second in range(
            math.ceil((extent.sound_end if outlasts else extent.picture_end) - 1e-6)
        ):
            parts = []
            while extent.size and shot.time < second + 1:
                if shot.time == second or shot.time + 1e-6 < extent.picture_end:
                    parts += self._shot(0, shot)
                shot = next(shots)
            if extent.samples is not None:
                parts.append(_Part(0, second, second + 1, samples=RATE))
            yield parts

    def _duplex(self) -> None:
        options, plan = self._options, self._plan
        if len(self._extents) != 1 or self._extents[0].kind == "image" or options.prompt:
            raise Error("a duplex call is planned from one video or sound, and no prompt")
        head, units = sum(map(self._sizes.count_tokens, self._layout.call_head())), []

        @functools.cache  # most seconds are alike
        def lay_out(
            *sized: tuple[int, int, int | None] | int,
        ) -> tuple[int, list[planning.Placement]]:
            pictures = [each for each in sized if isinstance(each, tuple)]
            counted = self._layout.unit(pictures, len(pictures) < len(sized))
            return self._sizes.count_tokens(counted), counted.placements

        for parts in self._units():
            tokens, placements = lay_out(*map(self._sized, parts)) if parts else (0, [])
            self._record(parts, placements)
            units.append(tokens)
        plan.total_tokens = head + sum(units)
        if any(units) and plan.context:
            room = plan.context - head - planning.UNIT_RESERVE
            plan.slides_after = {
                "listening": _seconds_within(room, units, 0),
                "speaking": _seconds_within(room, units, SPOKEN_ROWS),
            }
            if room < max(units):
                plan.notes.append(f"a second does not fit in a context of {plan.context:,} tokens")

    def _memory(self) -> Memory:
        options, sizes = self._options, self._sizes
        is_exact, speech_is_exact = decide_exact(options.precision, options.speech_precision)
        value_bytes, speech_bytes = (4 if each else 2 for each in (is_exact, speech_is_exact))
        weights = sizes.weights[is_exact, False]
        row_bytes = sizes.cache_row * (34 / 32 if options.cache == "8-bit" else value_bytes)
        state = sizes.hearing_cache * value_bytes if options.mode == "duplex" else 0
        flow = 0
        if options.speaks:
            tokens, steps = sizes.voice_tokens, sizes.flow_steps
            if options.voice:
                tokens, steps = len(options.voice.tokens), planning.FLOW_STEPS
            token_values = sizes.conformer_token + steps * sizes.estimator_token
            flow = token_values * planning.flow_cache_tokens(tokens)
            state += (sizes.tts_cache + flow) * speech_bytes
            weights += sizes.weights[speech_is_exact, True]
            weights -= sizes.weights[speech_is_exact, False]
        working = WORKING_BYTES + flow * speech_bytes  # the voice keeps a state to start from
        cache = int(row_bytes) * (self._plan.context or 0)
        return Memory(weights, working, cache, state)


def _seconds_within(room: int, units: Sequence[int], spoken: int) -> int:
    """How many seconds enter before one must leave, if the input goes round and round."""
    tokens = itertools.cycle(unit + spoken if unit else 0 for unit in units)
    totals = enumerate(itertools.accumulate(tokens))
    return next(seconds for seconds, total in totals if total - spoken > room)


def cheaper(extents: Sequence[Extent], options: Options) -> list[dict[str, float]]:
    """Options of falling cost: fewer slices, then no stacks, then fewer frames."""
    videos = [each for each in extents if each.kind == "video"]
    is_sliced = options.mode == "chat" and not videos
    most = options.max_slices or (SIGHT["max_slices"] if is_sliced else 1)
    if not videos:
        return [{"max_slices": slices} for slices in range(most, 0, -1)]
    schedules = [options.schedule_of(each) for each in videos]
    stack, fps = max(s.stack_frames for s in schedules), max(s.fps or 1 for s in schedules)
    same_rate = {"fps": fps}
    # A long video without a rate is thinned out in chat, and naming one would add frames.
    thinned = [e.duration for e, s in zip(videos, schedules, strict=True) if not s.fps]
    if options.mode == "chat" and max(thinned, default=0) > schedule.USUAL_MAX_FRAMES:
        fps, same_rate = schedule.USUAL_MAX_FRAMES / max(thinned), {}
    sizes = [*((slices, stack) for slices in range(most, 0, -1)), (1, 1)]
    steps = [{"max_slices": a, "stack_frames": b, **same_rate} for a, b in sizes]
    return steps + [steps[-1] | {"fps": rate} for rate in _round_rates() if rate < fps]


def _round_rates() -> list[float]:
    """From 99 down to 0.00001, with two digits."""
    return [digits / 10**places for places in range(7) for digits in range(99, 9, -1)]
