"""The whole conversion: open a checkpoint, plan every file, then write them."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from pathlib import Path

from .audio import plan_audio
from .checkpoint import Checkpoint, open_checkpoint
from .decoder import plan_decoder
from .mixes import Mix, find_mix
from .plan import Plan
from .token2wav import plan_token2wav
from .tts import plan_projector, plan_tts
from .vision import plan_vision
from .writer import write_files

FORMAT_VERSION = 1


def convert(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    *,
    quant: str = "Q4_K_M",
    progress: bool = True,
) -> Path:
    """Converts a checkpoint folder into GGUF files in `out`, and returns the decoder's file.

    MiniCPM-o 4.5 becomes the published set of files; a text-only Qwen3 or Llama becomes one.
    `quant`, one of `QUANTS`, applies to the decoder alone. Progress goes to stderr.
    """
    mix = find_mix(quant)
    source = open_checkpoint(Path(checkpoint))
    plans = plan_files(source, mix, source.fingerprint())
    write_files(Path(out), plans, copies=source.assets, progress=progress)
    return Path(out) / plans[-1].path


def plan_files(source: Checkpoint, mix: Mix, fingerprint: str) -> list[Plan]:
    """Every GGUF file of the model. The decoder's, by which a set is found, comes last."""
    weights, config = source.weights, source.config
    if source.model_type != "minicpmo":
        plan = plan_decoder(source.name, source.model_type, weights, config, source.vocabulary, mix)
        stamp(plan, fingerprint)
        return [plan]

    vocabulary = replace(source.vocabulary, splitter="qwen2")
    decoder = plan_decoder(source.name, "qwen3", weights.under("llm."), config, vocabulary, mix)
    plans = []
    if config.get("init_vision", bool, True):
        plans.append(plan_vision(weights, config, source.preprocessor))
    if config.get("init_audio", bool, True):
        plans.append(plan_audio(weights, config))
    if speech := source.token2wav:
        plans.append(plan_tts(weights, config, vocabulary))
        plans += plan_token2wav(speech.flow, speech.hift, speech.guidance_rate)
    plans.append(decoder)
    for plan in plans:
        stamp(plan, fingerprint)
    # The published projector file has exactly one key, and gets no more.
    return [plan_projector(weights), *plans] if speech else plans


def stamp(plan: Plan, fingerprint: str) -> None:
    """Marks a file, so that a loader can tell when the files of a set have different sources."""
    plan.add_keys("omni.", {"checkpoint": fingerprint, "format_version": FORMAT_VERSION})
