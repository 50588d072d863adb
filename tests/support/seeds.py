"""The conformance checkpoints' encoders, with any seed. benchmarks/accuracy.py uses this too."""

import json

import kit
import numpy as np
from probing import noise

import omni_cpp as omni
from omni_cpp._native import probe
from omni_cpp.convert import recipe
from omni_cpp.convert.audio import write_audio
from omni_cpp.convert.vision import write_vision
from omni_cpp.models import layout

# The most that `fast` may move an encoder's output, relative to its size.
ENCODER_ERROR = 0.03


def write_encoders(profile, seed, folder):
    """The two files that converting that whole checkpoint would give."""
    source = recipe.TINY_PROFILE if profile == "tiny" else kit.whole_kit() / "profiles" / profile
    specs = json.loads((source / "manifest.json").read_text("utf-8"))["model.safetensors"]
    config = json.loads((source / "files/config.json").read_text("utf-8"))
    for write, name, prefixes in (
        (write_vision, layout.VISION, ("vpm.", "resampler.")),
        (write_audio, layout.AUDIO, ("apm.", "audio_projection_layer.")),
    ):
        arrays = {
            key: recipe.widen(recipe.bfloat16_bits(key, spec, seed))
            for key, spec in specs.items()
            if key.startswith(prefixes)
        }
        (folder / name).parent.mkdir(parents=True)
        write(folder / name, arrays, config)


def encode_noise(model, name, rows, columns):
    pixels = 2 * recipe.uniform(name, 3 * rows * columns * 196) - 1
    patches = pixels.reshape(3, rows, 14, columns, 14).transpose(1, 3, 0, 2, 4).reshape(-1, 588)
    return probe.encode_patches(model._native, patches, rows, columns)


def encoder_outputs(folder, precision):
    """By encoder and input, for the perception goldens' inputs.

    `exact` is within 2e-5 of the goldens, and so stands for them at the seeds that have none.
    """
    model = omni.Model.load(folder, device="cpu", precision=precision, decoder=False, speech=False)
    features, speech = 0.5 * noise("audio.noise", 80, 233).T, kit.long_speech()
    stream = probe.AudioStream(model._native, 2)
    seconds = np.split(np.concatenate([np.zeros(480, "f4"), speech[:48_000]]), [16_480, 32_480])
    vision = {
        "noise": encode_noise(model, "vision.noise", 3, 25),
        "strip": encode_noise(model, "vision.strip", 98, 1),
    }
    for name, slices in (("small", 9), ("large", 1), ("tall", 2)):
        vision[name] = model.encode_image(kit.MEDIA / f"{name}.png", slices)
    audio = {
        "noise": probe.encode_features(model._native, features, True),
        "question": model.encode_audio(kit.samples("question.wav")),
        "streamed": np.concatenate([stream.push(each) for each in seconds]),
    }
    for name, length in (("second", 16_000), ("odd", 20_601), ("long", 496_000)):
        audio[name] = model.encode_audio(speech[:length])
    return {"vision": vision, "audio": audio}


def worst_errors(got, want):
    """For each encoder, its largest relative error and the input that had it."""
    return {
        encoder: max((kit.relative_error(got[encoder][name], x), name) for name, x in each.items())
        for encoder, each in want.items()
    }
