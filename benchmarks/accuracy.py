"""Prints what `fast` costs on each instruction set of this CPU, and fails if it is over a bound.

It needs the extra `test`. The trained models need `trained` too, and download 7 GB. For the `wide`
profile and the speech rows, set OMNI_CPP_CONFORMANCE to the folder of the whole conformance kit.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import kit
import seeds
from probing import golden_voice, noise, tapped

import omni_cpp as omni
from omni_cpp._native import probe, runtime
from omni_cpp.convert import convert, recipe
from omni_cpp.files import replacing
from omni_cpp.models import cache

DECODER_TOKENS = 512
HAS_WHOLE_KIT = bool(os.environ.get("OMNI_CPP_CONFORMANCE"))


@dataclass
class Row:
    name: str
    isa: str
    error: float
    bound: float | None = None
    note: str = ""

    @property
    def fails(self) -> bool:
        return self.bound is not None and not self.error <= self.bound  # so that NaN fails

    def __str__(self) -> str:
        bound = "" if self.bound is None else f"{self.bound:.2e}" + ", missed" * self.fails
        return f"| {self.name} | {self.isa} | {self.error:.2e} | {bound} | {self.note} |"


def peer_row(name: str, isa: str, ours: float, theirs: float, peer: str, factor: float) -> Row:
    note = f"{ours / theirs:.2f} times {peer}'s {theirs:.2e}; {factor} is allowed"
    return Row(name, isa, ours, factor * theirs, note)


def each_isa(options: argparse.Namespace) -> Iterator[str]:
    """Models that are loaded in the loop's body use that instruction set."""
    for isa in options.isa:
        with mock.patch.dict(os.environ, OMNI_CPP_ISA=isa):
            yield isa


def conformance(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    for profile in options.profiles:
        errors = defaultdict(list)
        for seed in options.seeds:
            with TemporaryDirectory(dir=folder) as files:
                seeds.write_encoders(profile, seed, Path(files))
                want = seeds.encoder_outputs(files, "exact")
                for isa in each_isa(options):
                    got = seeds.encoder_outputs(files, "fast")
                    for encoder, (error, name) in seeds.worst_errors(got, want).items():
                        errors[encoder, isa].append((error, seed, name))
        for (encoder, isa), found in errors.items():
            found.sort(reverse=True)
            worst = ", ".join(f"{seed} ({name}, {error:.2%})" for error, seed, name in found[:3])
            note = f"The worst of {len(found)} seeds: {worst}"
            largest = np.max([error for error, _, _ in found])
            yield Row(
                f"`{profile}` {encoder}, relative error", isa, largest, seeds.ENCODER_ERROR, note
            )


def audio(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    import peers

    yield from tower(
        "whisper-medium", peers.Whisper(peers.WHISPER_MEDIUM, folder), [peers.speech()], options
    )


def vision(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    import peers

    yield from tower("SigLIP", peers.Siglip(peers.SIGLIP, folder), peers.photographs(), options)


def tower(name: str, encoder: Any, inputs: list[Any], options: argparse.Namespace) -> Iterator[Row]:
    import peers
    import torch

    # Without instructions for bfloat16, PyTorch takes many minutes, so its results are kept.
    kept = options.cache / f"{name}-torch-{torch.__version__}.npz"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        want, narrow = (encoder.theirs(inputs, each) for each in (torch.float32, torch.bfloat16))
        with replacing(kept) as file:
            np.savez(file, float32=want, bfloat16=narrow)
    results = np.load(kept)
    theirs = kit.relative_error(results["bfloat16"], results["float32"])
    for isa in each_isa(options):
        ours = kit.relative_error(encoder.ours(inputs, "fast", load), results["float32"])
        yield peer_row(
            f"{name}, relative error", isa, ours, theirs, "bfloat16", peers.ENCODER_BOUND
        )


def decoder(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    import peers

    path = convert(peers.fetch(peers.SMOLLM), folder, quant="Q4_K_M", progress=False)
    exact = load(path, precision="exact")
    tokens = peers.prose(exact, DECODER_TOKENS)
    want = peers.our_logits(exact, tokens, DECODER_TOKENS)
    for kind, step in (("prefill", DECODER_TOKENS), ("decode", 1)):
        theirs = peers.mean_divergence(peers.llama_cpp_logits(path, tokens, step), want)
        for isa in each_isa(options):
            ours = peers.mean_divergence(peers.our_logits(load(path), tokens, step), want)
            name = f"SmolLM2 Q4_K_M {kind}, mean KL"
            yield peer_row(name, isa, ours, theirs, "llama.cpp", peers.DECODER_BOUND)
    for isa in each_isa(options):
        got = peers.our_logits(load(path, cache="8-bit"), tokens, 1)
        yield Row('The same with `cache="8-bit"`', isa, peers.mean_divergence(got, want))


def speech(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    if not HAS_WHOLE_KIT:
        return
    recipe.make_checkpoint(kit.whole_kit() / "profiles/wide", folder / "checkpoint")
    path = convert(folder / "checkpoint", folder / "model", quant="F16", progress=False)
    exact = load(path, precision="exact")
    logits, mel = tts_logits(exact), flow_mel(exact)
    wave = probe.vocode_mel(exact._native, mel, 0)
    for isa in each_isa(options):
        fast = load(path)
        for name, got, want in (
            ("TTS logits", tts_logits(fast, logits), logits),
            ("mel", flow_mel(fast), mel),
            ("vocoder on the same mel", probe.vocode_mel(fast._native, mel, 0), wave),
        ):
            yield Row(f"`wide` {name}, relative error", isa, kit.relative_error(got, want))


def load(path: Path, **options: Any) -> omni.Model:
    return omni.Model.load(path, device="cpu", **options)


def tts_logits(model: omni.Model, lead: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
    """Those of each draw. The draws are made from `lead`, so that two runs do not part ways."""
    width = kit.golden("perception", "wide")["arrays"]["llm.hidden"]["shape"][1]
    seen: list[NDArray[np.float32]] = []

    def observer(_: str, values: NDArray[np.float32]) -> NDArray[np.float32] | None:
        seen.append(values)
        return None if lead is None else lead[len(seen) - 1]

    speaker = probe.SpeechPipeline(model._native, None, omni.Sampling(flow_steps=1)._native(), 0)
    probe.observe(model._native, {"tts.logits"}, observer)
    for group in kit.golden("speech", "wide")["cases"]["duplex"]["groups"]:
        hidden = noise(group["hidden"], len(group["ids"]), width)
        speaker.say(runtime.Mode.duplex, group["ids"], hidden, group["last"])
    probe.observe(model._native, set(), None)
    return np.stack(seen)


def flow_mel(model: omni.Model) -> NDArray[np.float32]:
    case = kit.golden("speech", "wide")["cases"]["offline"]
    with tapped(model, "flow.mel") as seen:
        model.vocode(case["tokens"], golden_voice(case["voice"], "wide"), case["seed"])
    return np.concatenate(seen["flow.mel"])


def main() -> int:
    parts = {part.__name__: part for part in (conformance, audio, vision, decoder, speech)}
    isas, profiles = runtime.available_isas(), ["tiny", "wide"][: 1 + HAS_WHOLE_KIT]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=list(parts))
    # The scalar ops are the reference, and round no activation.
    add("--isa", nargs="+", choices=isas, default=[isa for isa in isas if isa != "scalar"] or isas)
    add("--profiles", nargs="+", choices=profiles, default=profiles)
    add(
        "--seeds", nargs="+", type=int, default=range(8), help="the goldens' is 0 (default: 0 to 7)"
    )
    add(
        "--cache",
        type=Path,
        default=cache.cache_folder() / "benchmarks",
        help="keeps PyTorch's results (default: %(default)s)",
    )
    options = parser.parse_args()
    if not HAS_WHOLE_KIT:
        print("no `wide` rows, since OMNI_CPP_CONFORMANCE is not set", file=sys.stderr)
    print("| Measure | Instruction set | `fast` | Bound | Note |\n| --- | --- | --- | --- | --- |")
    failed = False
    for name in options.only:
        with TemporaryDirectory() as folder:
            for row in parts[name](Path(folder), options):
                print(row, flush=True)
                failed |= row.fails
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
