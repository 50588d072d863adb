"""Settings, and their way into the native runtime."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from typing import TypeVar

import numpy as np

from omni_cpp._native import runtime
from omni_cpp.errors import Error

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. Unset fields take the mode's defaults. Temperature 0 is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    repetition_window: int | None = None
    length_penalty: float | None = None
    min_tokens: int | None = None
    listen_scale: float | None = None
    listen_top_k: int | None = None
    force_listen_count: int | None = None
    max_unit_tokens: int | None = None
    speech_temperature: float | None = None
    speech_attention: str | None = None
    flow_steps: int | None = None
    first_window: int | None = None

    def _native(self) -> runtime.Sampling:
        values = asdict(self)
        if (name := self.speech_attention) is not None:
            names = runtime.SpeechAttention.__members__
            values["speech_attention"] = choose("speech_attention", name, names)
        return fill(runtime.Sampling(), **values)


@dataclass(frozen=True)
class Window:
    """What leaves the context as a call goes on: "off", "basic" or "context".

    "basic" drops the oldest input once there are more than `high` rows, down to `low`. "context"
    keeps `units` units, and the last `previous` tokens that the model said in older ones.
    """

    policy: str
    _: KW_ONLY
    high: int | None = None
    low: int | None = None
    units: int | None = None
    previous: int | None = None

    def _native(self) -> runtime.Window:
        policy = choose("the window", self.policy, runtime.Policy.__members__)
        return fill(runtime.Window(), **(asdict(self) | {"policy": policy}))


def choose(name: str, value: str, choices: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
    return choices[value]


def fill(target: T, **values: object) -> T:
    """Sets the fields of a native struct, leaving those that are None at their defaults."""
    for name, value in values.items():
        if value is None:
            continue
        native = value._native() if isinstance(value, Sampling | Window) else value
        try:
            setattr(target, name, utf8(native) if isinstance(native, str) else native)
        except TypeError:
            raise Error(f"{name} cannot be {value!r:.60}; check its type and range") from None
    return target


def utf8(text: str) -> bytes:
    """The runtime reads what a lone surrogate becomes here as U+FFFD."""
    return text.encode(errors="surrogatepass")


def decide_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbits(32)
    if not (isinstance(seed, int | np.integer) and 0 <= seed < 1 << 32):
        raise Error(f"seed cannot be {seed!r}; use a whole number from 0 to {(1 << 32) - 1}")
    return int(seed)
