"""The conformance kit: where its files are, and how to read them."""

import json
import os
import wave
from pathlib import Path

import numpy as np
import pytest

LOCAL = Path(__file__).parents[1] / "conformance"
MEDIA = LOCAL / "media"


def whole_kit():
    """The folder with the `wide` and `full` profiles and the official tokenizer."""
    folder = os.environ.get("OMNI_CPP_CONFORMANCE")
    if not folder:
        pytest.skip("set OMNI_CPP_CONFORMANCE to the folder of the whole conformance kit")
    return Path(folder)


def golden_folder(profile):
    return (LOCAL if profile == "tiny" else whole_kit()) / "golden" / profile


def golden(name, profile="tiny"):
    return json.loads((golden_folder(profile) / f"{name}.json").read_text(encoding="utf-8"))


def golden_arrays(name, profile="tiny"):
    return np.load(golden_folder(profile) / f"{name}.npz")


def samples(name):
    with wave.open(str(MEDIA / name)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def long_speech():
    """`speech` of the perception goldens: 45 s that grow quieter twice."""
    speech = np.resize(samples("talk.wav"), 720_000)
    speech[8 * 16000 :] /= 4
    speech[18 * 16000 :] /= 4
    return speech


def relative_error(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(np.float64(want))


def assert_perception(name, got, profile="tiny"):
    entry = golden("perception", profile)["arrays"][name]
    assert list(got.shape) == entry["shape"], name
    want = golden_arrays("perception", profile)[name]
    assert relative_error(got.reshape(-1)[:: entry["step"]], want) <= 2e-5, name
