"""Finding, fetching and loading models, and what is said when that fails."""

import json
import os
import shutil
import subprocess
import sys

import gguf
import kit
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from probing import ids, linked_copy, noise, rewrite, second

import omni_cpp as omni
from omni_cpp._native import blocks, probe, runtime
from omni_cpp.convert import convert, recipe
from omni_cpp.models import sources

DECODER = "MiniCPM-o-4_5-F16.gguf"
VISION = "vision/MiniCPM-o-4_5-vision-F16.gguf"
AUDIO = "audio/MiniCPM-o-4_5-audio-F16.gguf"
TEXT_ONLY = {"vision": False, "audio": False, "speech": False}
BLOCK_TYPES = ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return linked_copy(tiny_folder, tmp_path / "模型 copy")


def logits(model):
    return probe.Decoder(model._native, 40).feed(range(100, 140), 0)[0]


def refusal(source, kind=omni.ModelError, **options):
    with pytest.raises(kind) as caught:
        omni.Model.load(source, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def without_our_keys(folder):
    for path in list(folder.rglob("*.gguf")):
        rewrite(path, path, lambda keys: {k: v for k, v in keys.items() if "omni." not in k})
    return folder


@pytest.mark.parametrize("name", ["F16", *BLOCK_TYPES])
def test_blocks_agree_with_the_gguf_package(name):
    size = gguf.GGML_QUANT_SIZES[Type[name]][1]
    stored = np.random.default_rng(0).integers(0, 256, 4096 * size, np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities
        want = gguf.dequantize(stored, Type[name])
    finite = np.isfinite(want)
    assert finite.mean() > 0.9
    assert np.array_equal(blocks.dequantize(stored, Type[name])[finite], want[finite])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_block_type_loads(tiny_folder, tmp_path, load, name):
    def stored(_, values):
        if values.ndim == 2:
            return blocks.quantize(values, Type[name]).reshape(len(values), -1), Type[name]

    def widened(each, values):
        return (gguf.dequantize(*stored(each, values)), Type.F32) if values.ndim == 2 else None

    rewrite(tiny_folder / DECODER, tmp_path / "stored.gguf", tensor=stored)
    rewrite(tiny_folder / DECODER, tmp_path / "widened.gguf", tensor=widened)
    want = logits(load(tmp_path / "widened.gguf", precision="exact", **TEXT_ONLY))
    for precision, bound in (("exact", 2e-5), ("fast", 5e-2)):
        got = logits(load(tmp_path / "stored.gguf", precision=precision, **TEXT_ONLY))
        assert kit.relative_error(got, want) < bound


def test_no_key_of_ours_is_required(folder, tiny, load):
    model = load(without_our_keys(folder), precision="exact")
    assert np.array_equal(logits(model), logits(tiny))
    assert np.array_equal(model.vocode([1, 2, 3]), tiny.vocode([1, 2, 3]))
    assert probe.bad_tokens(model._native) == []
    with pytest.raises(omni.ModelError, match="row 151692 of emb_text"):
        model.say("The default rows lie outside so small a table.")


def test_the_official_vocabulary_without_our_keys(tmp_path, load):
    official = kit.whole_kit() / "profiles/tokenizer-official"
    profile = tmp_path / "profile"
    shutil.copytree(recipe.TINY_PROFILE, profile)
    manifest = json.loads((profile / "manifest.json").read_text()) | {"tokenizer": str(official)}
    tables = {"llm.model.embed_tokens": 151748, "llm.lm_head": 151748, "tts.emb_text": 152064}
    for name, rows in tables.items():
        manifest["model.safetensors"][f"{name}.weight"]["shape"][0] = rows
    (profile / "manifest.json").write_text(json.dumps(manifest))
    config = json.loads((profile / "files/config.json").read_text()) | {"vocab_size": 151748}
    config["tts_config"]["num_text_tokens"] = 152064
    (profile / "files/config.json").write_text(json.dumps(config))
    recipe.make_checkpoint(profile, tmp_path / "checkpoint")
    decoder = convert(tmp_path / "checkpoint", tmp_path / "model", quant="Q4_K_M", progress=False)
    for path in (decoder, *decoder.parent.glob("tts/*tts*.gguf")):  # renaming a key hides it
        path.write_bytes(path.read_bytes().replace(b"omni.", b"gone."))
    shutil.copy(kit.MEDIA / "voice.wav", decoder.parent / "assets/HT_ref_audio.wav")

    model = load(decoder)
    listed = json.loads((official / "tokenizer_config.json").read_text())["bad_token_ids"]
    assert sorted(probe.bad_tokens(model._native)) == sorted(listed)
    with model.session("duplex", seed=0) as call:
        call.prefill(second(0))
        events = list(call.generate(force_tokens=ids(model, "<|speak|>Hello there")))
    assert events[0] == omni.Text("Hello there", [9707, 1052])
    assert len(events[1].samples) == 24000


def test_sources(tiny, tiny_folder, checkpoint_of, load, capsys):
    def same(source, **options):
        return np.array_equal(logits(load(source, precision="exact", **options)), logits(tiny))

    assert same(tiny_folder / DECODER)
    assert same(str(tiny_folder), quant="Q8_0")  # a lone decoder is taken whatever its type
    assert same("synthetic:tiny")
    assert same(checkpoint_of("tiny"), quant="F16")
    capsys.readouterr()
    assert same(checkpoint_of("tiny"), quant="F16")
    assert not capsys.readouterr().err  # converted only once
    assert not same(checkpoint_of("tiny"))


def test_quant_picks_among_decoders(folder, folder_of):
    (folder / "my voice.gguf").touch()
    assert sources.locate(folder, None, ["decoder"]).decoder == folder / DECODER
    small = folder / "MiniCPM-o-4_5-Q4_K_M.gguf"
    small.symlink_to(folder_of("tiny", "Q4_K_M") / small.name)
    (folder / f"._{small.name}").write_bytes(b"\0\5\26\7")
    assert sources.locate(folder, None, ["decoder"]).decoder == small
    assert sources.locate(folder, "f16", ["decoder"]).decoder == folder / DECODER
    assert "Q6_K" in refusal(folder, quant="Q6_K")


@pytest.mark.parametrize(
    ("part", "files", "use"),
    [
        ("vision", "vision/*", lambda model: model.encode_image(kit.MEDIA / "small.png")),
        ("audio", "audio/*", lambda model: model.encode_audio(second(0))),
        ("speech", "t*/*.gguf", lambda model: model.vocode([1, 2, 3])),
        ("decoder", "*.gguf", lambda model: model.chat("Hello", max_tokens=1)),
    ],
)
def test_a_part_can_be_left_out(folder, load, part, files, use):
    for path in list(folder.glob(files)):
        path.unlink()
    assert str(folder) in refusal(folder)
    model = load(folder, **{part: False})
    with pytest.raises(omni.Error, match=f"{part}=True"):
        use(model)
    other = model.encode_audio(second(0)) if part != "audio" else model.tokenize("Hello")
    assert other.size


@pytest.mark.parametrize("name", [DECODER, VISION, "token2wav-gguf/hifigan2.gguf"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"<!DOCTYPE html>\n<html>404</html>", 'begins with "<!DOCTYPE html>'),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (lambda data: b"", "empty"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:-1000], "lies outside"),
    ],
)
def test_damaged_files(folder, name, damage, cause):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    (folder / name).write_bytes(damage(data))
    message = refusal(folder)
    assert all(each in message for each in (str(folder / name), cause, "again"))


def test_a_file_in_the_wrong_place(folder):
    assert "not a decoder" in refusal(folder / VISION)
    shutil.copy(folder / AUDIO, folder / "other")
    os.replace(folder / "other", folder / VISION)
    assert f"{VISION}: key clip." in refusal(folder)


def test_parts_of_two_models(folder, tmp_path):
    recipe.make_checkpoint(recipe.TINY_PROFILE, tmp_path / "checkpoint", seed=1)
    convert(tmp_path / "checkpoint", tmp_path / "other", quant="F16", progress=False)
    os.replace(tmp_path / "other" / AUDIO, folder / AUDIO)
    message = refusal(folder)
    assert all(each in message for each in (AUDIO, DECODER, "two different models"))

    def narrower(name, values):
        if name.startswith("audio_projector.linear2"):
            return values[:128], Type.F16 if values.ndim == 2 else Type.F32

    rewrite(without_our_keys(folder) / AUDIO, folder / AUDIO, tensor=narrower)
    assert "two different models (a size of 128 meets 256)" in refusal(folder)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "gemma", "architecture is 'gemma'"),
        ("omni.format_version", 2, "upgrade"),
        ("qwen3.block_count", 4, "blk.3.attn_norm.weight is missing"),
        ("qwen3.embedding_length", 512, "[512, 256] where [any, 512]"),
        ("qwen3.attention.head_count", 0, "impossible value 0"),
        ("qwen3.attention.head_count_kv", 3, "cannot share"),
        ("tokenizer.ggml.pre", "tekken", "tekken"),
    ],
)
def test_wrong_keys(folder, key, value, cause):
    rewrite(folder / DECODER, folder / DECODER, lambda keys: keys | {key: value})
    message = refusal(folder)
    assert cause in message
    assert DECODER in message


def test_damaged_weights_are_noticed(folder, load):
    def spoil(name, values):
        return (values * np.nan, Type.F32) if name == "output_norm.weight" else None

    rewrite(folder / DECODER, folder / DECODER, tensor=spoil)
    with pytest.raises(omni.ModelError, match="not finite"):
        load(folder).chat("Hello")


def test_wrong_arguments(tiny_folder, tmp_path, monkeypatch):
    assert "no such file" in refusal(tmp_path / "nothing")
    assert "no such file" in refusal("models/decoder.gguf")
    assert "neither" in refusal(tmp_path)
    assert "synthetic:full" in refusal("synthetic:huge")
    assert "precision" in refusal(tiny_folder, omni.Error, precision="int4")
    assert "threads" in refusal(tiny_folder, omni.Error, threads=0)
    assert "tpu" in refusal(tiny_folder, omni.DeviceError, device="tpu")
    monkeypatch.setenv("OMNI_CPP_ISA", "mmx")
    assert "scalar" in refusal(tiny_folder, omni.DeviceError, device="cpu")


@pytest.mark.parametrize("isa", runtime.available_isas())
def test_each_instruction_set_gives_the_same_model(tiny, tiny_folder, monkeypatch, isa):
    monkeypatch.setenv("OMNI_CPP_ISA", isa)
    model = omni.Model.load(tiny_folder, device="cpu", precision="exact", threads=3)
    assert model.device == f"cpu ({isa}, 3 threads)"
    assert kit.relative_error(logits(model), logits(tiny)) < 2e-5
    sound = 0.1 * noise("sound", 8000)
    assert kit.relative_error(model.encode_audio(sound), tiny.encode_audio(sound)) < 2e-5


def test_too_little_memory(folder):
    """A sparse file stands for a part larger than any machine's memory."""
    with (folder / "huge.gguf").open("wb") as file:
        writer = gguf.GGUFWriter(file.name, "clip")
        writer.add_tensor_info("v.huge", (1 << 20, 1 << 19), np.dtype(np.float16), 1 << 40)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        file.truncate((1 << 40) + 4096)
    os.replace(folder / "huge.gguf", folder / VISION)
    message = refusal(folder, omni.DeviceError, device="cpu")
    assert all(each in message for each in ("needs 1099.5 GB", "is free", "leave out"))
    (folder / VISION).unlink()


def test_limits_of_a_container(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/box/memory.max": "5000000\n",
        "sys/fs/cgroup/pod/box/memory.stat": "anon 1000000\nfile 3000000\n",
    }
    assert runtime.usable_cores(str(tmp_path)) == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert runtime.usable_cores(str(tmp_path)) == 1
    assert runtime.available_memory(str(tmp_path)) == 4_000_000


def test_import_needs_only_numpy():
    code = "import omni_cpp, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "PIL", "gguf", "huggingface_hub", "filelock", "tqdm", "torch", "yaml"} & set(
        loaded
    )
