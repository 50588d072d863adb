"""The files planned at full size have every key and tensor of the published set."""

import json
import shutil
import zlib

import gguf
import kit
import numpy as np
import pytest
from checkpoints import all_merges

from omni_cpp.convert import synthetic
from omni_cpp.convert.checkpoint import Checkpoint, Token2Wav
from omni_cpp.convert.config import Config
from omni_cpp.convert.mixes import find_mix
from omni_cpp.convert.noise import Noise
from omni_cpp.convert.pipeline import plan_files
from omni_cpp.convert.tensors import Weights
from omni_cpp.convert.vocabulary import read_vocabulary
from omni_cpp.models.layout import OMNI_NAME

TOKEN2WAV = [f"token2wav-{name}" for name in ("encoder", "flow_matching", "flow_extra", "hifigan2")]
PARTS = ["audio", "vision", "tts", "projector", *TOKEN2WAV]
TYPE_NAMES = {"UINT32": "u32", "INT32": "i32", "FLOAT32": "f32", "BOOL": "bool", "STRING": "string"}


def layout(name):
    return json.loads((kit.whole_kit() / "gguf-layout" / f"{name}.json").read_bytes())


@pytest.fixture(scope="module")
def official_vocabulary(tmp_path_factory):
    source, folder = kit.whole_kit() / "profiles/tokenizer-official", tmp_path_factory.mktemp("bpe")
    for name in ("vocab.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    merges = all_merges(json.loads((source / "vocab.json").read_bytes()))
    (folder / "merges.txt").write_text("\n".join(merges), encoding="utf-8")
    return read_vocabulary(folder)


@pytest.fixture(scope="module")
def converted_plans(official_vocabulary):
    profile = kit.whole_kit() / "profiles/full"
    manifest = json.loads((profile / "manifest.json").read_bytes())

    def weights(file):
        specs = manifest[file].items()
        return Weights(
            {name: Noise(tuple(spec["shape"]), name, 0, 1) for name, spec in specs}, file
        )

    source = Checkpoint(
        OMNI_NAME,
        Config.read(profile / "files/config.json"),
        weights("model.safetensors"),
        official_vocabulary,
        Config.read(profile / "files/preprocessor_config.json"),
        Token2Wav(weights("assets/token2wav/flow.pt"), weights("assets/token2wav/hift.pt"), 0.7),
    )
    mixes = (find_mix("F16"), find_mix("Q4_K_M"))
    return {plan.path: plan for mix in mixes for plan in plan_files(source, mix, "fingerprint")}


@pytest.fixture(scope="module")
def synthetic_plans():
    return {plan.path: plan for plan in synthetic.plan_full()}


def summary(kind, value):
    """A long value as the layout files give it."""
    if kind == "f32[]":
        first = pytest.approx(value[:3], abs=1e-8)
        return {"count": len(value), "first": first, "sum": pytest.approx(sum(value), abs=1e-6)}
    if kind == "string":
        return {"bytes": len(value.encode()), "crc32": f"{zlib.crc32(value.encode()):08x}"}
    data = np.int32(value) if kind == "i32[]" else "".join(f"{item}\n" for item in value).encode()
    crc = f"{zlib.crc32(data):08x}"
    return {"count": len(value), "first": value[:3], "last": value[-1], "crc32": crc}


def assert_layout(plan, want, ignored=()):
    tensors = {
        name: [list(t.shape[::-1]), stored.name] for name, (t, stored) in plan.entries.items()
    }
    assert tensors == want["tensors"]
    ours = {key for key in plan.keys if key.startswith("omni.")}
    assert plan.keys.keys() - ours - {*ignored} == want["metadata"].keys() - {*ignored}
    for key, (kind, value) in want["metadata"].items():
        if key not in (*ignored, "general.name"):  # theirs is the name of a scratch folder
            got = plan.keys[key]
            assert (summary(kind, got) if isinstance(value, dict) else got) == value, key


@pytest.mark.parametrize("name", ["llm-f16", "llm-q4_k_m", *PARTS])
def test_a_converted_file_has_the_published_layout(converted_plans, name):
    assert_layout(converted_plans[layout(name)["file"]], layout(name))


@pytest.mark.parametrize("name", ["llm-q4_k_m", "token2wav-prompt_cache", *PARTS])
def test_a_synthetic_file_has_the_published_layout(synthetic_plans, name):
    words = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges", "tokenizer.chat_template")
    assert_layout(synthetic_plans[layout(name)["file"]], layout(name), ignored=words)


def test_the_synthetic_added_tokens_have_their_real_ids(synthetic_plans, official_vocabulary):
    tokens = synthetic_plans["MiniCPM-o-4_5-Q4_K_M.gguf"].keys["tokenizer.ggml.tokens"]
    real = official_vocabulary
    added = {index: token for index, token in real.tokens.items() if token in real.added}
    assert len(added) == 106
    assert {index: tokens[index] for index in added} == added


def test_keys_are_stored_in_the_published_types(tmp_path):
    layouts = [layout(name) for name in ("llm-f16", *PARTS)]
    synthetic.build("tiny", tmp_path, progress=False)
    for want in layouts:
        fields = gguf.GGUFReader(tmp_path / want["file"]).fields
        for key, (kind, _) in want["metadata"].items():
            if key != "tokenizer.chat_template":  # the tiny tokenizer has none
                types = fields[key].types
                assert TYPE_NAMES[types[-1].name] + "[]" * (len(types) - 1) == kind, key
