"""How many tokens, and how much memory, some media will take. No weights are loaded."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from omni_cpp.errors import Error
from omni_cpp.media.recording import WHOLE, Selection
from omni_cpp.options import choose
from omni_cpp.planning import minicpm, qwen
from omni_cpp.planning.extent import check_number, describe, measure
from omni_cpp.planning.result import Plan, Size
from omni_cpp.planning.sizes import ModelSizes, read_sizes

__all__ = ["TARGETS", "Plan", "plan"]

TARGETS: dict[str, type[minicpm.Options | qwen.Options]] = {
    minicpm.NAME: minicpm.Options,
    qwen.NAME: qwen.Options,
}


def plan(
    *media: Any,
    target: str = minicpm.NAME,
    duration: float | None = None,
    size: Size | None = None,
    audio_samples: int | None = None,
    start: float = 0,
    end: float | None = None,
    track: int | str | None = None,
    fit: int | None = None,
    model: str | os.PathLike[str] | None = None,
    quant: str | None = None,
    **options: Any,
) -> Plan:
    """Plans for files, `Image`, `Audio` and `Video`, and for media that is only described.

    `size` is (width, height), and `audio_samples` are at 16 kHz. `start`, `end` and `track` apply
    to files, as in `Video`. `fit` is a budget of tokens to propose options for. The weights of
    `model` are not loaded; without it, the sizes are those of the published Q4_K_M. `options` are
    the target's own, as docs/planning.md lists them.
    """
    names = [field.name for field in fields(choose("target", target, TARGETS))]
    if unknown := [name for name in options if name not in names]:
        raise Error(f"{target} has no option {unknown[0]}; choose from {', '.join(names)}")
    if fit is not None:
        check_number("fit", fit, 1, 10**12)
    if model is None and quant is not None:
        raise Error("quant picks among a model's decoders; name the model too")
    selection = Selection(start, end, track)
    if selection != WHOLE and not media:
        raise Error("start, end and track are for files; give the part's own duration instead")
    measured = (measure(each, selection) for each in media)
    if target == qwen.NAME:
        if model is not None:
            raise Error(f"{target} is planned without a model; leave it out")
        theirs = qwen.Options(**options)
        if size and duration and not theirs.use_audio_in_video:  # then the sound stands apart
            described = describe(duration, size, 0) + describe(None, None, audio_samples or None)
        else:
            described = describe(duration, size, audio_samples)
        extents = _required([*measured, *described])
        steps = qwen.cheaper(extents, theirs)
        return _fitted(lambda step: qwen.plan(extents, replace(theirs, **step)), steps, fit)
    ours = minicpm.Options(**options)
    extents = _required([*measured, *describe(duration, size, audio_samples)])
    sizes = ModelSizes() if model is None else read_sizes(model, quant)
    steps = minicpm.cheaper(extents, ours)
    return _fitted(
        lambda step: minicpm.Planner(extents, replace(ours, **step), sizes).plan(), steps, fit
    )


def _required(extents: list[Any]) -> list[Any]:
    if not extents:
        raise Error("there is nothing to plan; give files, or a duration, a size or audio samples")
    return extents


def _fitted(
    make: Callable[[dict[str, Any]], Plan], steps: Sequence[dict[str, float]], budget: int | None
) -> Plan:
    """The plan as asked for, with the first of the ever cheaper `steps` that meets the budget."""
    result = make({})
    if budget is None:
        return result
    if make(steps[0]).total_tokens <= budget:
        index = 0
    else:
        index = bisect.bisect(steps, False, key=lambda step: make(step).total_tokens <= budget)
    if index == len(steps):
        least = make(steps[-1]).total_tokens
        raise Error(
            f"no frame rate or resolution fits {budget:,} tokens, since the least is {least:,}; "
            "cut the input shorter, or allow more"
        )
    result.fit, result.fit_tokens = steps[index], make(steps[index]).total_tokens
    return result
