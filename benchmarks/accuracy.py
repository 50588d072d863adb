"""Prints what the precision `fast` costs, and fails if that is over a bound.

It needs the extras `test` and `trained`, and downloads 7 GB. The speech rows need the `wide`
profile, so set OMNI_CPP_CONFORMANCE to the folder of the whole conformance kit.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import kit
import peers
from probing import golden_voice, noise, tapped

import omni_cpp as omni
from omni_cpp._native import probe, runtime
from omni_cpp.convert import convert, recipe

DECODER_TOKENS = 512


@dataclass
class Row:
    name: str
    ours: float
    theirs: float | None = None
    peer: str = ""
    bound: float = 0

    @property
    def fails(self) -> bool:
        return self.theirs is not None and not self.ours <= self.bound * self.theirs

    def __str__(self) -> str:
        start = f"| {self.name} | {self.ours:.2e} |"
        if self.theirs is None:
            return f"{start} | | |"
        verdict = f"{self.bound}, exceeded" if self.fails else self.bound
        return (
            f"{start} {self.theirs:.2e} ({self.peer}) | {self.ours / self.theirs:.2f} | {verdict} |"
        )


def audio(folder: Path) -> Iterator[Row]:
    ours, theirs = peers.Whisper(peers.WHISPER_MEDIUM, folder).errors([peers.speech()])
    yield Row("whisper-medium, relative error", ours, theirs, "bfloat16", peers.ENCODER_BOUND)


def vision(folder: Path) -> Iterator[Row]:
    ours, theirs = peers.Siglip(peers.SIGLIP, folder).errors(peers.photographs())
    yield Row("SigLIP, relative error", ours, theirs, "bfloat16", peers.ENCODER_BOUND)


def decoder(folder: Path) -> Iterator[Row]:
    path = convert(peers.fetch(peers.SMOLLM), folder, quant="Q4_K_M", progress=False)
    for name, step in (("prefill", DECODER_TOKENS), ("decode", 1)):
        ours, theirs = peers.divergences(path, DECODER_TOKENS, step)
        yield Row(f"SmolLM2 Q4_K_M {name}, mean KL", ours, theirs, "llama.cpp", peers.DECODER_BOUND)

    exact, small = omni.Model.load(path, precision="exact"), omni.Model.load(path, cache="8-bit")
    tokens = peers.prose(exact, DECODER_TOKENS)
    logits = (peers.our_logits(model, tokens, 1) for model in (small, exact))
    yield Row('The same with `cache="8-bit"`', peers.mean_divergence(*logits))


def speech(folder: Path) -> Iterator[Row]:
    if "OMNI_CPP_CONFORMANCE" not in os.environ:
        print("no speech rows, since OMNI_CPP_CONFORMANCE is not set", file=sys.stderr)
        return
    recipe.make_checkpoint(kit.whole_kit() / "profiles/wide", folder / "checkpoint")
    path = convert(folder / "checkpoint", folder / "model", quant="F16", progress=False)
    exact, fast = (omni.Model.load(path, precision=each) for each in ("exact", "fast"))

    logits = tts_logits(exact)
    error = kit.relative_error(tts_logits(fast, logits), logits)
    yield Row("`wide` TTS logits, relative error", error)
    mel = flow_mel(exact)
    yield Row("`wide` mel, relative error", kit.relative_error(flow_mel(fast), mel))
    want, got = (probe.vocode_mel(model._native, mel, 0) for model in (exact, fast))
    yield Row("`wide` vocoder on the same mel, relative error", kit.relative_error(got, want))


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
    parts = {part.__name__: part for part in (audio, vision, decoder, speech)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    print("| Measure | `fast` | Peer | Ratio | Bound |\n| --- | --- | --- | --- | --- |")
    failed = False
    for name in chosen:
        with TemporaryDirectory() as folder:
            for row in parts[name](Path(folder)):
                print(row, flush=True)
                failed |= row.fails
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
