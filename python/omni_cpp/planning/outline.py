"""The few sizes of a model that a plan needs, from its files' headers."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from omni_cpp._native import blocks, runtime, text
from omni_cpp.default_voice import CLIP, OFFICIAL_VOCABULARY_SIZE, PROMPT_CACHE
from omni_cpp.errors import ModelError
from omni_cpp.media import Audio
from omni_cpp.sources import PART_FILES, locate

CLIP_SAMPLES = 96_320  # the makers' default voice lasts 6.02 s
FLOW_STEPS = 5
WEIGHTS = {  # bytes of each part, in `fast` and in `exact`
    "decoder": (4_670_518_400, 4_671_134_848),
    "vision": (1_013_400_032, 1_014_805_440),
    "audio": (656_392_192, 660_078_592),
    "speech": (758_400_794, 1_139_314_228),
}

# Tensors that stay in their file or are never read, as in session/load.cpp.
_NOT_RESIDENT = re.compile(
    r"(token_embd|emb_text)\.weight|resampler\.pos_embed_k|(projector_spk|prompt_cache)\..*"
)


@dataclass(frozen=True)
class Header:
    integer: Callable[[str], int | None]
    tensors: Mapping[str, tuple[list[int], int]]  # the shape, and the stored bytes

    def total_rows(self, pattern: str) -> int:
        return sum(
            shape[0] for name, (shape, _) in self.tensors.items() if re.fullmatch(pattern, name)
        )

    def weight_bytes(self, exact: bool) -> int:
        return sum(
            size // 2 if size == 4 * math.prod(shape) and not exact else size
            for name, (shape, size) in self.tensors.items()
            if not _NOT_RESIDENT.fullmatch(name)
        )


@dataclass(frozen=True)
class Outline:
    """The defaults are those of the published Q4_K_M. Caches are counted in values, not bytes."""

    weights: Mapping[str, tuple[int, int]] = field(default_factory=lambda: WEIGHTS)
    view_side: int = 448
    view_patch: int = 14
    view_rows: int = 64
    max_slices: int = 9
    image_ids: bool = True
    cache_row: int = 73_728
    hearing_cache: int = 73_728_000
    tts_cache: int = 126_812_160
    conformer_token: int = 14_336
    estimator_token: int = 65_536  # for each step of the flow
    voice_tokens: int = 151
    flow_steps: int = FLOW_STEPS
    clip_samples: int | None = CLIP_SAMPLES
    tokenizer: text.Tokenizer | None = None

    def count(self, words: bytes) -> int:
        """Without the vocabulary this is exact for the templates, and near for other text."""
        if self.tokenizer:
            return len(self.tokenizer.encode(words))
        pieces = text.split_text(words.decode(errors="replace"), "qwen2")
        whole = sum(-(-len(piece.encode()) // (13 if piece.isascii() else 5)) for piece in pieces)
        return whole + pieces.count(" synthesize")  # the templates' one word of two tokens


def from_headers(read: Callable[[str], Header]) -> Outline:
    """`read` takes "decoder", or a file's name in the published layout."""
    flow = [f"token2wav-gguf/{name}.gguf" for name in ("encoder", "flow_matching")]
    rest = [f"token2wav-gguf/{name}.gguf" for name in ("flow_extra", "hifigan2")]
    decoder, vision, audio = map(read, ["decoder", *PART_FILES["vision"], *PART_FILES["audio"]])
    speech = [read(name) for name in (PART_FILES["speech"][0], *flow, *rest)]
    tts, conformer, estimator = speech[:3]
    parts = {"decoder": [decoder], "vision": [vision], "audio": [audio], "speech": speech}
    keys = r"blk\.\d+\.attn_k\.weight"
    conformer_keys = r"encoders\.\d+\.self_attn\.linear_k\.weight"
    tts_rows = (tts.integer("llama.context_length") or 0) + 32  # and a burst of draws
    return Outline(
        weights={
            part: (
                sum(file.weight_bytes(False) for file in files),
                sum(file.weight_bytes(True) for file in files),
            )
            for part, files in parts.items()
        },
        view_side=vision.integer("clip.vision.image_size") or 0,
        view_patch=vision.integer("clip.vision.patch_size") or 0,
        view_rows=vision.total_rows(r"resampler\.query"),
        max_slices=vision.integer("omni.max_slices") or Outline.max_slices,
        image_ids=vision.integer("omni.image_ids") != 0,
        cache_row=2 * decoder.total_rows(keys),
        hearing_cache=2
        * audio.total_rows(r"encoder\.blocks\.\d+\.attn\.key\.weight")
        * audio.total_rows(r"encoder\.positional_embedding"),
        tts_cache=2 * tts.total_rows(keys) * tts_rows,
        # The upper stack and the estimator have two frames to a token, and that has two branches.
        conformer_token=2 * conformer.total_rows(conformer_keys)
        + 4 * conformer.total_rows(f"up_{conformer_keys}"),
        estimator_token=8 * estimator.total_rows(r"estimator\.blocks\.\d+\.attn\.to_k\.weight"),
    )


def read_outline(source: str | os.PathLike[str], quant: str | None) -> Outline:
    where = locate(source, quant, ["decoder", *PART_FILES])

    def open_file(name: str) -> runtime.GgufFile:
        path = where.decoder if name == "decoder" else where.folder / name
        return runtime.GgufFile(os.fsencode(path or ""), "download or convert the model again")

    def read(name: str) -> Header:
        file = open_file(name)
        return Header(file.integer, blocks.tensor_sizes(file))

    tokenizer = text.read_tokenizer(open_file("decoder"))
    if tokenizer.find("<|listen|>") is None:
        raise ModelError(f"{source}: it is a text-only model, which takes no media")
    clip_samples = None
    if (where.folder / CLIP).is_file():
        clip_samples = len(Audio(where.folder / CLIP).samples)
    elif len(tokenizer) == OFFICIAL_VOCABULARY_SIZE and not where.is_synthetic:
        clip_samples = CLIP_SAMPLES
    outline = replace(from_headers(read), tokenizer=tokenizer, clip_samples=clip_samples)
    if not (where.folder / PROMPT_CACHE).is_file():
        return replace(outline, voice_tokens=(clip_samples or 0) // 640)  # 25 a second
    cache = read(PROMPT_CACHE)
    shape, _ = cache.tensors.get("prompt_cache.conformer_att_cache", ([0, 0], 0))
    steps = cache.integer("mtmd.prompt_cache.n_timesteps") or FLOW_STEPS
    return replace(outline, voice_tokens=shape[-2] // 2, flow_steps=steps)
