"""A bad checkpoint or a failed run gives one line, and leaves nothing that looks like a model."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from mock_hub import files_of

from omni_cpp.convert import convert, recipe
from omni_cpp.errors import Error, ModelError

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
FLOW, HIFT, YAML = (f"assets/token2wav/{name}" for name in ("flow.pt", "hift.pt", "flow.yaml"))
PAGE = b"<!DOCTYPE html><html><body>Sign in</body></html>"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    recipe.make_checkpoint(recipe.TINY_PROFILE, folder)
    return folder


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def refusal(folder):
    out = folder.with_name("out")
    with pytest.raises(ModelError) as caught:
        convert(folder, out, quant="F16", progress=False)
    assert not files_of(out)
    assert re.fullmatch(r".+; .+", str(caught.value)), "one line, ending with the cure"
    return str(caught.value)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", INDEX, SHARD, FLOW, HIFT])
def test_a_missing_file_is_named(copy, file):
    (copy / file).unlink()
    assert file in refusal(copy)


def test_a_missing_tokenizer_is_named(copy):
    (copy / "tokenizer.json").unlink()
    (copy / "merges.txt").write_text("a b c\n")
    assert "merges.txt: merge 1, 'a b c'" in refusal(copy)
    (copy / "vocab.json").unlink()
    assert "neither tokenizer.json nor vocab.json" in refusal(copy)


def test_a_path_that_is_no_folder_is_named(tmp_path):
    assert "absent: is not a folder" in refusal(tmp_path / "absent")


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        (SHARD, lambda data: data[:-1], "is cut off"),
        (SHARD, lambda data: data[:100], "is cut off"),
        (SHARD, lambda data: b"", "is cut off"),
        (SHARD, lambda data: PAGE, "is not a safetensors file"),
        (SHARD, lambda data: POINTER, "Git LFS pointer"),
        (SHARD, lambda data: data.replace(b'"shape"', b'"shope"', 1), "damaged header"),
        (SHARD, lambda data: data.replace(b"[0, ", b"[2, ", 1), "damaged header"),
        (SHARD, lambda data: data.replace(b'"BF16"', b'"I8"  ', 1), "has type I8"),
        (SHARD, lambda data: data.replace(b"tts.emb_code", b"tts.emb_coda"), "lacks tts.emb_code"),
        (FLOW, lambda data: data[:-1000], "cut off"),
        (FLOW, lambda data: data[:5000] + b"flip" + data[5004:], "Bad CRC"),
        (HIFT, lambda data: POINTER, "not a torch.save archive"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "not a JSON object"),
        ("tokenizer.json", lambda data: PAGE, "not valid JSON"),
        (YAML, lambda data: data + b"\n\t[", "not valid YAML"),
        (YAML, lambda data: data.replace(b"0.7", b"0,7"), "inference_cfg_rate must be a number"),
    ],
)
def test_a_damaged_file_is_named(copy, file, change, cause):
    (copy / file).write_bytes(change((copy / file).read_bytes()))
    message = refusal(copy)
    assert message.startswith(str(copy / file))
    assert cause in message


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "model_type", "gemma3"),
        ("config.json", "model_type", None),
        ("config.json", "version", 2.6),
        ("config.json", "quantization_config", {"quant_method": "awq"}),
        ("config.json", "rope_scaling", {"rope_type": "yarn", "factor": 4}),
        ("config.json", "attention_bias", True),
        ("config.json", "num_attention_heads", None),
        ("config.json", "num_attention_heads", "4"),
        ("config.json", "num_key_value_heads", 3),
        ("config.json", "rms_norm_eps", -1),
        ("config.json", "vision_config", []),
        ("config.json", "vision_config.num_attention_heads", 7),
        ("config.json", "audio_config.encoder_attention_heads", 0),
        ("config.json", "tts_config.num_vq", 4),
        ("config.json", "tts_config.condition_type", "text"),
        ("config.json", "tts_config.attention_type", "banded"),
        ("config.json", "tts_config.audio_bos_token_id", 512),
        ("preprocessor_config.json", "norm_mean", [0.4, 0.5, 0.5]),
        ("tokenizer.json", "model.type", "Unigram"),
        ("tokenizer_config.json", "bad_token_ids", ["7"]),
        (INDEX, "weight_map.x", "../elsewhere.safetensors"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(copy, file, key, value):
    values = section = json.loads((copy / file).read_bytes())
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    (copy / file).write_text(json.dumps(values))
    assert f"{file}: {key} is {'missing' if value is None else json.dumps(value)}," in refusal(copy)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"head_dim": 128', '"head_dim": 64', "has shape [128], expected [64]"),
        (INDEX, '"vpm.post_layernorm.bias"', '"vpm.post_layernorm.weight"', "no tensor vpm.post"),
        ("tokenizer.json", '"id":507', '"id":508', "only 508 embedding rows"),
    ],
)
def test_files_that_do_not_fit_each_other_are_refused(copy, file, old, new, cause):
    (copy / file).write_bytes((copy / file).read_bytes().replace(old.encode(), new.encode()))
    assert cause in refusal(copy)


def test_swapped_token2wav_files_are_refused(copy):
    shutil.copyfile(copy / FLOW, copy / HIFT)
    assert "hift.pt: has no tensor conv_pre.weight" in refusal(copy)


def test_a_weight_that_is_not_a_number_is_refused(copy):
    (copy / SHARD).write_bytes((copy / SHARD).read_bytes()[:-2] + b"\xc0\x7f")
    assert re.search(r"head_code.* size nan", refusal(copy))


def test_yaml_tags_are_not_constructed(copy, tmp_path):
    with (copy / YAML).open("a") as file:
        file.write(f"\nextra: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    assert convert(copy, tmp_path / "out", quant="F16", progress=False).exists()
    assert not (tmp_path / "ran").exists()


def test_an_unknown_quant_lists_the_known_ones(checkpoint, tmp_path):
    with pytest.raises(Error, match="'Q3'; choose one of F16, Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0"):
        convert(checkpoint, tmp_path, quant="Q3")


def test_too_little_disk_is_reported_before_writing(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000_000))
    with pytest.raises(Error, match=r"need 0.0\d GB of disk, but 0.02 GB is free"):
        convert(checkpoint, tmp_path, progress=False)
    assert not files_of(tmp_path)


def test_an_output_that_is_a_file_is_reported(checkpoint, tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(Error, match=r"out.*: cannot be written"):
        convert(checkpoint, tmp_path / "out", progress=False)
