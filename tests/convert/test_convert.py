"""Converting the tiny checkpoint: the makers' values, our keys, and forms that mean the same."""

import json
import shutil
import subprocess
import sys
import zlib

import gguf
import kit
import numpy as np
import pytest

from omni_cpp.convert import QUANTS, convert, recipe
from omni_cpp.convert.audio import write_audio
from omni_cpp.convert.safetensors_file import read_shards
from omni_cpp.convert.torch_file import read_state_dict
from omni_cpp.convert.vision import write_vision

DIGESTS = json.loads((kit.LOCAL / "tiny-digests.json").read_text())
DECODER, AUDIO, VISION, TTS, PROJECTOR, _, FLOW, _, VOCODER = DIGESTS["files"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    recipe.make_checkpoint(recipe.TINY_PROFILE, folder)
    return folder


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    return convert(checkpoint, tmp_path_factory.mktemp("gguf"), quant="F16", progress=False).parent


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def convert_beside(folder):
    return convert(folder, folder.with_name("out"), quant="F16", progress=False).parent


def keys(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def arrays(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def checksums(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in files}


def edit_json(path, change):
    values = json.loads(path.read_bytes())
    change(values)
    path.write_text(json.dumps(values))


def source_arrays(checkpoint):
    return {name: tensor.whole() for name, tensor in read_shards(checkpoint).tensors.items()}


def test_the_bundled_profile_is_the_one_of_the_digests():
    manifest = (recipe.TINY_PROFILE / "manifest.json").read_bytes()
    assert f"{zlib.crc32(manifest):08x}" == DIGESTS["manifest_crc32"]


@pytest.mark.parametrize("file", DIGESTS["files"])
def test_tensors_match_the_digests(converted, file):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(converted / file).tensors}
    assert tensors.keys() == DIGESTS["files"][file].keys()
    for name, (dims, type_name, crc, *computed) in DIGESTS["files"][file].items():
        tensor = tensors[name]
        assert (tensor.shape.tolist(), tensor.tensor_type.name) == (dims, type_name), name
        values = tensor.data.astype("<f4").reshape(-1)
        if computed:
            samples = values[[values.size * k // 17 for k in (1, 5, 10, 16)]]
            # The makers fold the TTS head in bfloat16. The other samples have seven digits.
            tolerance = 1e-2 if name == "head_code.0.weight" else 2e-6
            np.testing.assert_allclose(samples, computed[0], rtol=tolerance, err_msg=name)
        else:
            assert f"{zlib.crc32(values.tobytes()):08x}" == crc, name


def test_our_keys_carry_the_checkpoints_settings(copy):
    def change(config):
        config["audio_chunk_length"] = 2
        del config["tts_config"]["attention_type"]
        config["tts_config"]["streaming_sliding_window_audio_window_size"] = 77

    edit_json(copy / "config.json", change)
    (copy / "preprocessor_config.json").write_text('{"max_slice_nums": 4, "use_image_id": false}')
    flow = copy / "assets/token2wav/flow.yaml"
    flow.write_text(flow.read_text().replace("cfg_rate: 0.7", "cfg_rate: 0.25"))
    out = convert_beside(copy)

    want = {
        DECODER: {"bad_token_ids": [7, 8, 94, 95, 96]},
        AUDIO: {"chunk_seconds": 2.0},
        VISION: {"max_slices": 4, "image_ids": False},
        TTS: {
            "audio_bos_row": 447,
            "text_eos_row": 452,
            "attention_type": "sliding_recompute",
            "attention_window": 77,
        },
        FLOW: {"guidance_rate": 0.25},
    }
    stamp = {"checkpoint": keys(out / DECODER)["omni.checkpoint"], "format_version": 1}
    for file in DIGESTS["files"]:
        ours = {name[5:]: value for name, value in keys(out / file).items() if name[:5] == "omni."}
        assert ours == ({} if file == PROJECTOR else stamp | want.get(file, {})), file


def test_the_mel_filters_match_the_golden(converted):
    kit.assert_perception(
        "audio.filters", np.reshape(keys(converted / AUDIO)["filters"], (80, 201))
    )


@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", "assets/token2wav/hift.pt"])
def test_other_weights_give_another_fingerprint(converted, copy, tmp_path, file):
    recipe.make_checkpoint(recipe.TINY_PROFILE, tmp_path / "other", seed=1)
    shutil.copyfile(tmp_path / "other" / file, copy / file)
    fingerprints = {
        keys(out / FLOW)["omni.checkpoint"] for out in (converted, convert_beside(copy))
    }
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("quant", "file_type", "base", "output", "sensitive", "bits"),
    [
        ("Q8_0", 7, "Q8_0", "Q8_0", "Q8_0", 8),
        ("Q6_K", 18, "Q6_K", "Q6_K", "Q6_K", 6),
        ("Q5_K_M", 17, "Q5_K", "Q6_K", "Q6_K", 5),
        ("Q4_K_M", 15, "Q4_K", "Q6_K", "Q6_K", 4),
        ("Q4_0", 2, "Q4_0", "Q6_K", "Q4_0", 4),
    ],
)
def test_a_quant_changes_only_the_decoder(
    checkpoint, converted, tmp_path, quant, file_type, base, output, sensitive, bits
):
    assert quant in QUANTS
    decoder = convert(checkpoint, tmp_path, quant=quant, progress=False)
    assert decoder == tmp_path / f"MiniCPM-o-4_5-{quant}.gguf"
    got, want = checksums(tmp_path), checksums(converted)
    del got[decoder.name], want[DECODER]
    assert got == want
    assert keys(decoder) == keys(converted / DECODER) | {"general.file_type": file_type}

    exact = arrays(converted / DECODER)
    special = {"output": output, "blk.2.attn_v": sensitive, "blk.2.ffn_down": sensitive}
    for tensor in gguf.GGUFReader(decoder).tensors:
        stored = special.get(tensor.name.removesuffix(".weight"), base)
        assert tensor.tensor_type.name == ("F32" if "norm" in tensor.name else stored)
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        # Uniform values on n levels have a relative error of about 1 / n.
        assert kit.relative_error(values, exact[tensor.name]) < 1.2 / 2**bits, tensor.name


def test_the_voice_assets_are_carried_over(copy):
    shutil.copyfile(kit.MEDIA / "voice.wav", copy / "assets/HT_ref_audio.wav")
    got, source = checksums(convert_beside(copy)), checksums(copy)
    assets = [
        "token2wav/campplus.onnx",
        "token2wav/speech_tokenizer_v2_25hz.onnx",
        "HT_ref_audio.wav",
    ]
    assert got.keys() == {*DIGESTS["files"], *(f"assets/{name}" for name in assets)}
    assert all(got[f"assets/{name}"] == source[f"assets/{name}"] for name in assets)


def test_a_checkpoint_converts_into_its_own_folder(converted, copy):
    before = checksums(copy)
    convert(copy, copy, quant="f16", progress=False)
    assert checksums(copy) == before | checksums(converted)


def test_parts_that_the_config_turns_off_are_left_out(copy):
    edit_json(copy / "config.json", lambda config: config.update(init_tts=False, init_vision=False))
    shutil.rmtree(copy / "assets")
    assert checksums(convert_beside(copy)).keys() == {DECODER, AUDIO}


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_files_saved_again_on_windows_give_the_same_set(converted, copy, has_tokenizer_json):
    if not has_tokenizer_json:
        (copy / "tokenizer.json").unlink()
    for path in copy.rglob("*"):
        if path.suffix in (".json", ".txt", ".yaml"):
            text = path.read_text(encoding="utf-8")
            path.write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert checksums(convert_beside(copy)) == checksums(converted)


def test_files_from_other_versions_of_transformers_give_the_same_set(converted, copy):
    def move_rope(config):
        del config["rope_scaling"]
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}

    def join_merges(tokenizer):
        tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]

    def shorten(settings):
        del settings["added_tokens_decoder"]
        settings["eos_token"] = {"__type": "AddedToken", "content": settings["eos_token"]}

    edit_json(copy / "config.json", move_rope)
    edit_json(copy / "tokenizer.json", join_merges)
    edit_json(copy / "tokenizer_config.json", shorten)
    (copy / "merges.txt").write_text("tokenizer.json comes first")
    assert checksums(convert_beside(copy)) == checksums(converted)


def test_the_older_spelling_of_weight_norm_gives_the_same_vocoder(converted, copy, monkeypatch):
    def read_renamed(path):
        state = read_state_dict(path)
        if path.name == "flow.pt":
            return state
        stem = "parametrizations.weight.original"
        return {
            "generator."
            + name.replace(f"{stem}0", "weight_g").replace(f"{stem}1", "weight_v"): array
            for name, array in state.items()
        }

    monkeypatch.setattr("omni_cpp.convert.checkpoint.read_state_dict", read_renamed)
    np.testing.assert_equal(arrays(convert_beside(copy) / VOCODER), arrays(converted / VOCODER))


def test_the_tts_head_is_folded_in_float32(checkpoint, converted):
    head = read_shards(checkpoint).under("tts.head_code.0.parametrizations.weight.original")
    gain, direction = (np.float64(head.get(index).whole()) for index in "01")
    want = gain * direction / np.linalg.norm(direction, axis=1, keepdims=True)
    np.testing.assert_allclose(arrays(converted / TTS)["head_code.0.weight"].T, want, rtol=1e-6)


def test_the_encoders_are_written_from_plain_arrays(checkpoint, converted, tmp_path):
    source = source_arrays(checkpoint)
    write_audio(tmp_path / "a.gguf", source, {"audio_config": {"encoder_attention_heads": 2}})
    write_vision(tmp_path / "v.gguf", source, {"vision_config": {"num_attention_heads": 2}})
    np.testing.assert_equal(arrays(tmp_path / "a.gguf"), arrays(converted / AUDIO))
    np.testing.assert_equal(arrays(tmp_path / "v.gguf"), arrays(converted / VISION))


@pytest.mark.parametrize(
    ("declared", "drop", "blocks"), [(3, True, 2), (2, False, 2), (2, True, 1), (2, None, 1)]
)
def test_a_vision_layer_is_dropped_only_if_all_are_present(
    checkpoint, tmp_path, declared, drop, blocks
):
    tower = {"num_attention_heads": 2, "num_hidden_layers": declared}
    config = {"vision_config": tower, "drop_vision_last_layer": drop}
    write_vision(tmp_path / "v.gguf", source_arrays(checkpoint), config)
    assert keys(tmp_path / "v.gguf")["clip.vision.block_count"] == blocks
    assert sum(name.endswith("ln1.bias") for name in arrays(tmp_path / "v.gguf")) == blocks


def test_progress_goes_to_stderr_and_torch_is_not_imported(checkpoint, tmp_path):
    program = (
        "import sys; from omni_cpp.convert import convert;"
        "convert(*sys.argv[1:], quant='F16'); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, checkpoint, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
    assert "100%" in result.stderr
