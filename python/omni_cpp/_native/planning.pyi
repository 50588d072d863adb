from collections.abc import Sequence
from typing import TypeAlias

from .media import SlicePlan
from .runtime import GgufFile, Model, SessionOptions
from .text import Tokenizer

CONTEXTS: dict[str, int]
UNIT_RESERVE: int
FLOW_STEPS: int

_Part: TypeAlias = tuple[int, int, int | None] | int | bytes

class Placement:
    rows: int
    slices: SlicePlan | None

class Counted:
    rows: int
    texts: list[tuple[str, int]]
    placements: list[Placement]

class Layout:
    def __init__(self, tokenizer: Tokenizer, **sight: int) -> None: ...
    def set_session(self, options: SessionOptions, clip_samples: int | None, /) -> None: ...
    def chat(self, parts: Sequence[_Part], has_video: bool, /) -> Counted: ...
    def call_head(self) -> list[Counted]: ...
    def unit(self, pictures: Sequence[_Part], hears: bool, /) -> Counted: ...

def flow_cache_tokens(prompt_tokens: int, /) -> int: ...
def rehearse(folder: bytes, decoder: bytes, exact: bool, speech: bool, /) -> Model: ...
def cache_sizes(model: Model, /) -> dict[str, int]: ...
def cached_voice(cache: GgufFile, /) -> tuple[int, int]: ...
