"""How converted-1.tar.xz and converted-1.npz were made, by running this file under release 0.1.0.

The checkpoint is the tiny one, except that each tensor repeats a short run of values, so that the
converter's output compresses well. Later releases only read the two files, and call `answers`.
"""

import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import omni_cpp as omni
from omni_cpp.convert import convert, recipe

HERE = Path(__file__).parent
MEDIA = HERE.parent / "conformance/media"


def answers(model):
    picture, sound = omni.Image(MEDIA / "small.png"), omni.Audio(MEDIA / "question.wav")
    with model.session(seed=1) as chat:
        chat.prefill(picture, sound, "Hello, 世界")
        list(chat.generate(sampling=omni.Sampling(temperature=0), max_tokens=8))
        text_tokens, logits = np.array(chat.tokens), np.array(chat.logits)
    voice = omni.Voice([1, 2], np.zeros((4, 80)), np.ones(192))
    with model.session("duplex", voice=voice, seed=1) as call:
        events = []
        for second in sound.seconds():
            call.prefill(*second)
            events += call.generate(force_tokens=model.tokenize("<|speak|>Hi", True).tolist())
    speech = [token for each in events if isinstance(each, omni.Speech) for token in each.tokens]
    return {
        "image": model.encode_image(picture, max_slices=1)[0, ::16],
        "audio": model.encode_audio(sound)[::8],
        "text_tokens": text_tokens,
        "logits": logits,
        "speech_tokens": np.array(speech),
        "samples": np.asarray(model.vocode(range(0, 6000, 600), voice, seed=1))[::4],
    }


def period(name):
    """A prime, so that rows differ. Rows of a head must all differ, or their logits would tie."""
    if name.startswith("llm.model.layers."):
        return 13 * 256  # whole blocks, since these are quantized
    return 6563 if "head_code" in name else 509 if name.startswith("llm.") else 251


def make():
    def repeating(name, count, seed, start, uniform=recipe.uniform):
        run = uniform(name, period(name), seed)
        if name.endswith(("original0", "original1")):
            # A weight norm is folded into each row, which repeats only if few norms occur.
            run = np.where(run < 0.5, np.float32(0.25), np.float32(0.75))
        return run[np.arange(start, start + count) % len(run)]

    with tempfile.TemporaryDirectory() as checkpoint, tempfile.TemporaryDirectory() as out:
        with mock.patch.object(recipe, "uniform", repeating):
            recipe.make_checkpoint(recipe.TINY_PROFILE, Path(checkpoint))
        convert(checkpoint, out, quant="Q4_K_M", progress=False)
        with tarfile.open(HERE / "converted-1.tar.xz", "w:xz") as archive:
            archive.add(out, ".")
        model = omni.Model.load(out, device="cpu", precision="exact")
        np.savez_compressed(HERE / "converted-1.npz", **answers(model))


if __name__ == "__main__":
    make()
