"""What a plan says."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

Size = tuple[int, int]  # width, height


@dataclass
class InputPlan:
    """One picture, sound or video. `slices` is columns and rows, beside the `resized` overview."""

    name: str
    kind: str
    size: Size | None = None
    duration: float | None = None
    frames: int = 0
    resized: Size | None = None
    slices: Size | None = None
    slice_size: Size | None = None
    grid_thw: tuple[int, int, int] | None = None
    visual_tokens: int = 0
    audio_tokens: int = 0


@dataclass(frozen=True)
class Span:
    """A run of tokens from `inputs[input]`, and the seconds of it that they cover."""

    input: int
    kind: str
    start: float
    end: float
    tokens: int


@dataclass(frozen=True)
class Memory:
    """In bytes, on a CPU. Sessions share `weights` and `working`, and each has the others."""

    weights: int
    working: int
    cache: int
    state: int
    total: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", self.weights + self.working + self.cache + self.state)


@dataclass
class Plan:
    """What some media will cost. `total_tokens` also counts special tokens and text."""

    target: str
    inputs: list[InputPlan] = field(default_factory=list)
    timeline: list[Span] = field(default_factory=list, repr=False)
    total_tokens: int = 0
    context: int | None = None
    memory: Memory | None = None
    slides_after: dict[str, int] | None = None  # seconds, by what the model does
    fit: dict[str, float] | None = None  # options that meet the budget
    fit_tokens: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def video_tokens(self) -> int:
        """Of the videos' frames and stacks."""
        return sum(each.visual_tokens for each in self.inputs if each.kind == "video")

    @property
    def image_tokens(self) -> int:
        """Of the pictures."""
        return sum(each.visual_tokens for each in self.inputs if each.kind == "image")

    @property
    def audio_tokens(self) -> int:
        """Of all sound, the videos' too."""
        return sum(each.audio_tokens for each in self.inputs)

    @property
    def media_tokens(self) -> int:
        """The sum of those three: the encoders' tokens, without special tokens."""
        return self.video_tokens + self.image_tokens + self.audio_tokens

    @property
    def grid_thw(self) -> tuple[int, int, int] | None:
        """Of the first video, or else of the first picture."""
        videos_first = sorted(self.inputs, key=lambda each: each.kind != "video")
        return next((each.grid_thw for each in videos_first if each.grid_thw), None)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, without the fields that do not apply."""
        names = ("target", "video_tokens", "image_tokens", "audio_tokens", "media_tokens")
        totals = [(name, getattr(self, name)) for name in (*names, "grid_thw")]
        return _given(totals) | asdict(self, dict_factory=_given)


def _given(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None}
