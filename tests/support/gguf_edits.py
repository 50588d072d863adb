"""Writing GGUF files as other tools do, and looking at what the loader makes of them."""

import os

import gguf
import kit
import numpy as np
import pytest
from probing import golden_voice, noise, second, tapped

import omni_cpp as omni
from omni_cpp._native import probe, runtime

DECODER = "MiniCPM-o-4_5-F16.gguf"
VISION = "vision/MiniCPM-o-4_5-vision-F16.gguf"
AUDIO = "audio/MiniCPM-o-4_5-audio-F16.gguf"
TTS = "tts/MiniCPM-o-4_5-tts-F16.gguf"
CONFORMER = "token2wav-gguf/encoder.gguf"
ESTIMATOR = "token2wav-gguf/flow_matching.gguf"
EXTRA = "token2wav-gguf/flow_extra.gguf"
VOCODER = "token2wav-gguf/hifigan2.gguf"
PROMPT_CACHE = "token2wav-gguf/prompt_cache.gguf"
FILES = [DECODER, VISION, AUDIO, TTS, CONFORMER, ESTIMATOR, EXTRA, VOCODER]


class Contents:
    """A file's `keys`, each (value, *types), and its `tensors`."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = {name: each for name, each in reader.fields.items() if "GGUF." not in name}
        self.keys = {name: (each.contents(), *each.types) for name, each in fields.items()}
        self.tensors = {each.name: np.array(each.data) for each in reader.tensors}

    def write(self, path, keys=None, tensors=None, alignment=None, **splitting):
        """Writes a new file at `path`. In `keys` and `tensors`, None removes an entry."""
        if os.path.lexists(path):
            os.unlink(path)
        writer = gguf.GGUFWriter(path, "", **splitting)
        writer.kv_data[0].clear()
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, value in (self.keys | (keys or {})).items():
            if isinstance(value, tuple):
                writer.add_key_value(name, *value)
            elif value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, values in (self.tensors | (tensors or {})).items():
            if isinstance(values, tuple):
                writer.add_tensor(name, values[0], raw_dtype=values[1])
            elif values is not None:
                writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def only(name):
    """The options of `Model.load` for a model that reads this file and few others."""
    return {
        "decoder": name in (DECODER, TTS),
        "vision": name == VISION,
        "audio": name == AUDIO,
        "speech": name not in (DECODER, VISION, AUDIO),
        "precision": "exact",
    }


def result(model, name):
    """Values that depend on all the weights of this file."""
    if name == DECODER:
        tokens = model.tokenize("It's 12 o'clock.\n\nCafe\u0301 time!").tolist()
        return probe.Decoder(model._native, len(tokens)).feed(tokens, 0)[0]
    if name == VISION:
        return model.encode_image(kit.MEDIA / "small.png", max_slices=1)
    if name == AUDIO:
        return model.encode_audio(second(0))
    if name == TTS:
        sampling = omni.Sampling(flow_steps=1)._native()
        speaker = probe.SpeechPipeline(model._native, None, sampling, 0)
        with tapped(model, "tts.logits") as seen:
            speaker.say(runtime.Mode.duplex, [40, 41], noise("hidden", 2, 256), False)
        return np.concatenate(seen["tts.logits"])
    if name == PROMPT_CACHE:
        return model.vocode([1, 2, 3])
    return model.vocode([1, 2, 3], golden_voice("short"), flow_steps=1)


def refusal(action, *arguments, **options):
    with pytest.raises(omni.ModelError) as caught:
        action(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
