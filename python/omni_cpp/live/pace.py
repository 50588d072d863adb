"""Whether this machine keeps up with a duplex call, and which settings would make it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from omni_cpp import bench
from omni_cpp._native import planning, runtime
from omni_cpp.model import Model
from omni_cpp.options import Sampling
from omni_cpp.voice import Voice

# A second is measured at the start of a call, and costs more as the KV cache fills. So a remedy
# has to leave this much room, and a call that leaves less only just keeps up.
COMFORTABLE_SECONDS = 0.9
FEWEST_FLOW_STEPS = 2
MOST_REMEDIES = 3


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Seconds of computing in one second of a call, and the settings that they were taken with."""

    listening: float  # the audio encoder, and the decoder's pass over the sound
    view: float = 0  # a frame or a slice: the vision tower, and its tokens in that pass
    decoding: float  # the words of a spoken second
    tts: float
    flow: float
    vocoder: float

    views: int = 0  # in each second; a voice call has none
    takes_turns: bool = False
    flow_steps: int = planning.FLOW_STEPS
    has_fixed_steps: bool = False  # the published default voice was made for one number of steps
    threads: int | None = None  # None on a GPU
    cores: int = 1
    exact_flags: tuple[str, ...] = ()  # those that are set to "exact"

    @property
    def listening_second(self) -> float:
        # In streaming there is one frame in a turn, rather than one in each second.
        return self.listening + (0 if self.takes_turns else self.views * self.view)

    @property
    def spoken_second(self) -> float:
        speaking = self.decoding + self.tts + self.flow + self.vocoder
        return speaking if self.takes_turns else self.listening_second + speaking

    @property
    def slowest_second(self) -> float:
        return max(self.listening_second, self.spoken_second)


@dataclass(frozen=True)
class Remedy:
    """Settings of `omni-cpp talk` that together bring the slowest second to about `seconds`."""

    settings: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Verdict:
    """Whether a "voice" or "video" call keeps up. As a string, it says so in a few lines.

    `remedies` are those that give up the least, best first. `hints` have no estimate.
    """

    call: str
    keeps_up: bool
    listening_seconds: float
    speaking_seconds: float
    remedies: tuple[Remedy, ...] = ()
    hints: tuple[str, ...] = ()

    def __str__(self) -> str:
        is_tight = self.speaking_seconds > COMFORTABLE_SECONDS
        state = "only just keeps up" if is_tight else "keeps up"
        lines = [
            f"A {self.call} call {state if self.keeps_up else 'falls behind'}: a second takes "
            f"{self.listening_seconds:.2f} s to listen and {self.speaking_seconds:.2f} s to speak."
        ]
        for remedy in self.remedies:
            settings = " and ".join(remedy.settings)
            lines.append(f"  With {settings}, it would take about {remedy.seconds:.2f} s.")
        return "\n".join([*lines, *(f"  {hint}" for hint in self.hints)])


def measure(
    model: Model,
    *,
    sees: bool,
    speak: bool = True,
    voice: Voice | None = None,
    sampling: Sampling | None = None,
    max_slices: int | None = None,
    **others: Any,
) -> Pace:
    """Plays three spoken seconds of a call that has these options of `Model.session`."""
    work, steps = bench.Workload(model), sampling and sampling.flow_steps
    speaks = speak is not False
    settings = Sampling(force_listen_count=0, flow_steps=steps or None)
    with model.session(
        "duplex", speak=speaks, voice=voice, sampling=settings, context=others.get("context")
    ) as call:
        work.unit(call, "speak_audio")  # which has the system prompt, and touches new memory
        heard = work.unit(call, "speak_audio").stages
        last = work.unit(call, "speak_video" if sees else "speak_audio").stages
    least = {stage: min(seconds, last[stage]) for stage, seconds in heard.items()}
    threads = re.match(r"cpu .* (\d+) thread", model.device)
    precisions = {"--precision": model._precision, "--speech-precision": model._speech_precision}
    return Pace(
        listening=least["audio"] + least["prefill"],
        view=last["vision"] + last["prefill"] - least["prefill"] if sees else 0,
        decoding=least["decode"],
        tts=least["tts"],
        flow=least["flow"],
        vocoder=least["vocoder"],
        # A picture that is sliced has an overview too.
        views=0 if not sees else max_slices + 1 if max_slices and max_slices > 1 else 1,
        flow_steps=steps or planning.FLOW_STEPS,
        has_fixed_steps=voice is None and model._native.has_prompt_cache,
        threads=int(threads[1]) if threads else None,
        cores=runtime.usable_cores(),
        exact_flags=tuple(flag for flag, value in precisions.items() if value == "exact"),
    )


def judge(pace: Pace) -> Verdict:
    seconds = round(pace.listening_second, 3), round(pace.spoken_second, 3)
    verdict = Verdict("video" if pace.views else "voice", pace.spoken_second < 1, *seconds)
    if pace.spoken_second <= COMFORTABLE_SECONDS:
        return verdict
    remedies = tuple(_remedies(pace))[:MOST_REMEDIES]
    hints = [f"{flag} fast is quicker than exact." for flag in pace.exact_flags]
    if not (remedies or verdict.keeps_up):
        turns = replace(pace, takes_turns=True).spoken_second
        hints.append(
            "No setting is enough by this measurement. With --mode streaming the model takes "
            f"turns, and a second of its reply takes about {turns:.2f} s."
        )
    if pace.threads is not None:
        hints.append("An NVIDIA GPU, with --device cuda, would take the work off the CPU.")
    return replace(verdict, remedies=remedies, hints=tuple(hints))


def _remedies(pace: Pace) -> Iterator[Remedy]:
    """Each set of changes that is enough and has none to spare, the mildest first."""
    found: list[int] = []
    # Counting in binary reaches a change only after every combination of the milder ones.
    for chosen in range(1, 2 ** len(_CHANGES)):
        if any(earlier & chosen == earlier for earlier in found):
            continue
        options: list[tuple[tuple[str, ...], Pace]] = [((), pace)]
        for change in (each for bit, each in enumerate(_CHANGES) if chosen >> bit & 1):
            options = [((*told, new), after) for told, now in options for new, after in change(now)]
        for settings, after in options:
            if after.slowest_second <= COMFORTABLE_SECONDS:
                found.append(chosen)
                yield Remedy(settings, round(after.slowest_second, 3))
                break


# Each change yields the values that its setting could take, mildest first, and the pace with them.
_Options = Iterator[tuple[str, Pace]]


def _more_threads(pace: Pace) -> _Options:
    """Decoding and the TTS decoder wait for memory, so only the other stages are taken to gain."""
    if pace.threads is not None and pace.threads < pace.cores:
        stages = ("listening", "view", "flow", "vocoder")
        quicker = {name: getattr(pace, name) * pace.threads / pace.cores for name in stages}
        yield f"--threads {pace.cores}", replace(pace, **quicker)


def _one_slice(pace: Pace) -> _Options:
    if pace.views > 1:
        yield "--max-slices 1", replace(pace, views=1)


def _fewer_flow_steps(pace: Pace) -> _Options:
    """Nearly all of the flow's time is in its steps, which cost the same."""
    voice = " (which needs a --voice)" if pace.has_fixed_steps else ""
    for steps in range(pace.flow_steps - 1, FEWEST_FLOW_STEPS - 1, -1):
        flow = pace.flow * steps / pace.flow_steps
        yield f"--flow-steps {steps}{voice}", replace(pace, flow=flow)


def _no_pictures(pace: Pace) -> _Options:
    if pace.views:
        yield "no --camera or --screen", replace(pace, views=0)


def _taking_turns(pace: Pace) -> _Options:
    yield "--mode streaming", replace(pace, takes_turns=True)


def _text_replies(pace: Pace) -> _Options:
    yield "--no-speak", replace(pace, tts=0, flow=0, vocoder=0)


# From the change that gives up the least of the call to the one that gives up the most.
_CHANGES: tuple[Callable[[Pace], _Options], ...] = (
    _more_threads, _one_slice, _fewer_flow_steps, _no_pictures, _taking_turns, _text_replies,
)  # fmt: skip
