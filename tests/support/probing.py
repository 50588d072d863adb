"""Looking inside a running model, and the inputs that the goldens share."""

import os
import shutil
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import gguf
import kit
import numpy as np

import omni_cpp as omni
from omni_cpp._native import probe, runtime
from omni_cpp.convert.recipe import normal
from omni_cpp.models import locate


@contextmanager
def tapped(model, *names, replace=None):
    """Collects each value of the named taps. Those in `replace` are overwritten on the way."""
    seen, replace = defaultdict(list), replace or {}

    def observer(name, values):
        seen[name].append(values)
        return replace.get(name)

    probe.observe(model._native, {*names, *replace}, observer)
    try:
        yield seen
    finally:
        probe.observe(model._native, set(), None)


def noise(name, *shape):
    return normal(name, int(np.prod(shape))).reshape(shape)


def part(entry):
    """A part as the conversation goldens spell it."""
    if "text" in entry:
        return entry["text"]
    if "image" in entry:
        return omni.Image(kit.MEDIA / entry["image"], entry.get("max_slice_nums"))
    return omni.Audio(kit.samples(entry["audio"])[slice(*entry["range"])])


def golden_voice(name, profile="tiny", audio=None):
    golden = kit.golden("speech", profile)
    if name == "cloned":
        arrays = kit.golden_arrays("speech", profile)
        mel, embedding = arrays["voice.prompt_mel"].reshape(-1, 80), arrays["voice.embedding"]
        return omni.Voice(golden["cases"]["voice"]["tokens"], mel, embedding, audio)
    tokens = golden["voices"][name]["tokens"]
    mel = 2 * noise(f"voice.{name}.mel", 2 * len(tokens), 80) - 5
    return omni.Voice(tokens, mel, noise(f"voice.{name}.embedding", 192), audio)


def assert_speech(name, got, profile="tiny"):
    entry = kit.golden("speech", profile)["arrays"][name]
    assert list(got.shape) == entry["shape"], name
    want = kit.golden_arrays("speech", profile)[name]
    assert np.abs(got.reshape(-1)[:: entry["stride"]] - want).max() <= entry["tolerance"], name


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def text_of(events):
    return "".join(event.text for event in of_type(events, omni.Text))


def rewrite(source, target, keys=lambda values: values, tensor=lambda name, values: None):
    """Copies a GGUF file. `tensor` may give (values, type) to store in place of the original."""
    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    writer = gguf.GGUFWriter(f"{target}.new", "")
    writer.kv_data[0].clear()
    for name, value in keys({name: field.contents() for name, field in fields.items()}).items():
        writer.add_key_value(name, value, *fields[name].types)
    for each in reader.tensors:
        values, kind = tensor(each.name, each.data) or (each.data, each.tensor_type)
        writer.add_tensor(each.name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    os.replace(f"{target}.new", target)


def linked_copy(folder, target):
    """Replacing or removing a file of the copy leaves the original alone."""
    return Path(shutil.copytree(folder, target, copy_function=os.symlink))


def second(index):
    """A second of speech."""
    return omni.Audio(np.roll(kit.samples("talk.wav"), -16000 * index)[:16000])


def ids(model, text):
    return model.tokenize(text, special=True).tolist()


def summary(events):
    """Events in a form that compares by value."""
    return [(e.samples.tobytes(), e.tokens) if isinstance(e, omni.Speech) else e for e in events]


def load_compact(folder, *, device, precision="fast", decoder=True, **parts):
    """As on a card that is short of memory, however much this one has."""
    where = locate(folder, None, ["decoder"] * decoder)
    wanted = (parts.get(name, True) for name in ("vision", "audio", "speech"))
    backend = runtime.Device(device, precision == "exact", precision == "exact", 0)
    return omni.Model(
        probe.load_compact(backend, str(where.folder), str(where.decoder or ""), *wanted), where
    )
