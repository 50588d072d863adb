"""The few sizes of a model that a plan needs."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from omni_cpp._native import planning, runtime, text
from omni_cpp.errors import ModelError
from omni_cpp.media import Audio
from omni_cpp.models import PART_FILES, locate
from omni_cpp.models.layout import CLIP, OFFICIAL_VOCABULARY_SIZE, PROMPT_CACHE

CLIP_SAMPLES = 96_320  # OpenBMB's default voice lasts 6.02 s
SIGHT = {"side": 448, "patch": 14, "max_slices": 9, "rows_per_view": 64, "image_ids": True}
WEIGHTS = {  # bytes, by whether the precision is `exact` and whether speech is loaded
    (False, False): 5_722_530_560,
    (False, True): 6_221_201_920,
    (True, False): 6_441_316_608,
    (True, True): 7_581_769_216,
}


@dataclass(frozen=True)
class ModelSizes:
    """The defaults are those of the published Q4_K_M. Caches are counted in values, not bytes."""

    weights: Mapping[tuple[bool, bool], int] = field(default_factory=lambda: WEIGHTS)
    sight: Mapping[str, int] = field(default_factory=lambda: SIGHT)
    cache_row: int = 73_728
    hearing_cache: int = 73_728_000
    tts_cache: int = 126_812_160
    conformer_token: int = 14_336
    estimator_token: int = 65_536  # for each step of the flow
    voice_tokens: int = 151
    flow_steps: int = planning.FLOW_STEPS
    clip_samples: int | None = CLIP_SAMPLES
    tokenizer: text.Tokenizer | None = None

    def layout(self) -> planning.Layout:
        return planning.Layout(self.tokenizer or _small_tokenizer(), **self.sight)

    def count_tokens(self, counted: planning.Counted) -> int:
        if self.tokenizer:
            return counted.rows
        return counted.rows + sum(_estimate(words) - count for words, count in counted.texts)


@functools.cache
def _small_tokenizer() -> text.Tokenizer:
    """It has the official one's control tokens, and so shows where a prompt's text lies."""
    from omni_cpp.convert import recipe, vocabulary

    small = vocabulary.read_vocabulary(recipe.TINY_PROFILE.parent / "tokenizer-tiny")
    keys: dict[str, Any] = small.keys(max(small.tokens) + 1)
    names = ("tokens", "token_type", "merges", "pre")
    return text.Tokenizer(*(keys[f"tokenizer.ggml.{name}"] for name in names))


def _estimate(words: str) -> int:
    """The official tokenizer's count: exact for the templates, and near for other text."""
    pieces = text.split_text(words, "qwen2")
    whole = sum(-(-len(piece.encode()) // (13 if piece.isascii() else 5)) for piece in pieces)
    return whole + pieces.count(" synthesize")  # the templates' one word of two tokens


def read_sizes(source: str | os.PathLike[str], quant: str | None) -> ModelSizes:
    """The loader runs on a stand-in that only counts, and leaves the large matrices unread."""
    where = locate(source, quant, ["decoder", *PART_FILES])
    assert where.decoder
    files = os.fsencode(where.folder), os.fsencode(where.decoder)
    models = {setting: planning.rehearse(*files, *setting) for setting in WEIGHTS}
    model = models[False, True]
    sight = runtime.describe_sight(model)
    if sight is None:
        raise ModelError(f"{source}: it is a text-only model, which takes no media")
    weights = {setting: each.weight_bytes for setting, each in models.items()}

    clip_samples = None
    if (where.folder / CLIP).is_file():
        clip_samples = len(Audio(where.folder / CLIP).samples)
    elif len(model.tokenizer) == OFFICIAL_VOCABULARY_SIZE and not where.is_synthetic:
        clip_samples = CLIP_SAMPLES
    caches: dict[str, Any] = planning.cache_sizes(model)
    sizes = ModelSizes(
        weights, sight, clip_samples=clip_samples, tokenizer=model.tokenizer, **caches
    )
    if not model.has_prompt_cache:
        return replace(sizes, voice_tokens=(clip_samples or 0) // 640)  # 25 a second
    cache = runtime.GgufFile(os.fsencode(where.folder / PROMPT_CACHE), "download it again")
    tokens, steps = planning.cached_voice(cache)
    return replace(sizes, voice_tokens=tokens, flow_steps=steps)
