"""The loader is strict about what changes a result, and about nothing else."""

import functools
import json
import os
import re

import gguf
import kit
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from gguf_edits import (
    AUDIO,
    CONFORMER,
    DECODER,
    ESTIMATOR,
    FILES,
    PROMPT_CACHE,
    TTS,
    VISION,
    VOCODER,
    Contents,
    only,
    refusal,
    result,
)
from probing import linked_copy, noise
from prompt_caches import write_prompt_cache

import omni_cpp as omni
from omni_cpp._native import planning, probe, runtime

ONES = np.ones(256, np.float32)


@pytest.fixture(scope="module")
def original(tiny_folder):
    return functools.cache(lambda name: Contents(tiny_folder / name))


@pytest.fixture(scope="module")
def wanted(tiny):
    return functools.cache(lambda name: result(tiny, name))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return linked_copy(tiny_folder, tmp_path / "model")


@pytest.fixture
def edited(folder, original, load):
    """Loads the tiny model with other keys or tensors in one of its files."""

    def edit(name, keys=None, tensors=None):
        original(name).write(folder / name, keys, tensors)
        return load(folder, **only(name))

    return edit


# The keys that no tensor's shape can stand in for. The tiny model's rows of emb_text are its own.
NEEDED_KEYS = {
    DECODER: "architecture|head_count$|epsilon|freq_base|ggml.(tokens|token_type|merges)",
    VISION: "image_size|head_count|epsilon",
    AUDIO: "attention_heads",
    TTS: "architecture|head_count$|epsilon|context_length|_row",
}


@pytest.mark.parametrize("name", NEEDED_KEYS)
def test_only_keys_that_change_a_result_are_needed(edited, original, wanted, name):
    needed = [key for key in original(name).keys if re.search(NEEDED_KEYS[name], key)]
    others = {key: None for key in original(name).keys if key not in needed}
    assert np.array_equal(result(edited(name, others), name), wanted(name))
    for key in needed:
        if not key.endswith("_row"):
            assert name in refusal(edited, name, {key: None}), key


@pytest.mark.parametrize("kind", [Value.UINT64, Value.INT32, Value.INT64, Value.FLOAT64])
@pytest.mark.parametrize("name", [DECODER, VISION, AUDIO])
def test_numbers_of_any_type(edited, original, wanted, name, kind):
    keys = {
        key: (int(value), kind)
        for key, (value, stored, *_) in original(name).keys.items()
        if stored in (Value.UINT32, Value.INT32, Value.BOOL)
    }
    assert np.array_equal(result(edited(name, keys), name), wanted(name))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (DECODER, {"tokenizer.ggml.pre": "default"}),
        (DECODER, {"tokenizer.ggml.pre": "minicpm-o"}),
        (DECODER, {"tokenizer.ggml.pre": "deepseek-r1-qwen"}),
        (DECODER, {"qwen3.rope.scaling.type": "none", "qwen3.rope.scaling.factor": 4.0}),
        (DECODER, {"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 1.0}),
        (DECODER, {"qwen3.rope.scaling.type": "linear", "qwen3.rope.dimension_count": 128}),
        (DECODER, {"qwen3.attention.sliding_window": 0, "qwen3.attention.causal": True}),
        (DECODER, {"qwen3.attention.sliding_window": 40960, "qwen3.logit_scale": 0.0}),
        (DECODER, {"qwen3.attention.scale": 128**-0.5, "qwen3.feed_forward_length": 1}),
        (DECODER, {"qwen3.attention.head_count_kv": [2, 2, 2], "split.count": 0}),
        (DECODER, {"general.tags": [["a"], ["b", "c"]], "general.name": 7}),
        (TTS, {"tokenizer.ggml.pre": "tekken", "llama.vocab_size": 1}),
        (AUDIO, {"n_fft": 400, "d_model": "128", "general.architecture": "audio"}),
        (VISION, {"clip.minicpmv_version": 451, "clip.vision.projection_dim": 7}),
        (VOCODER, {"general.architecture": "hift", "general.alignment": (32, Value.UINT32)}),
    ],
)
def test_harmless_keys(edited, wanted, name, keys):
    assert np.array_equal(result(edited(name, keys), name), wanted(name))


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        (DECODER, "qwen3.rope.scaling.type", "yarn", "RoPE scaling"),
        (DECODER, "qwen3.rope.scaling.factor", 2.0, "RoPE scaling"),
        (DECODER, "qwen3.rope.scale_linear", 2.0, "RoPE scaling"),
        (DECODER, "qwen3.rope.scaling.attn_factor", 1.5, None),
        (DECODER, "qwen3.rope.dimension_count", 64, None),
        (DECODER, "qwen3.rope.freq_base", 0.0, None),
        (DECODER, "qwen3.attention.layer_norm_rms_epsilon", float("nan"), None),
        (DECODER, "qwen3.attention.head_count", 8, "key_length is 128"),
        (DECODER, "qwen3.attention.head_count", 4.5, None),
        (DECODER, "qwen3.attention.head_count_kv", [2, 1, 2], None),
        (DECODER, "qwen3.attention.sliding_window", 16, None),
        (DECODER, "qwen3.attention.causal", False, None),
        (DECODER, "qwen3.attention.scale", 0.5, None),
        (DECODER, "qwen3.final_logit_softcapping", 30.0, None),
        (DECODER, "qwen3.embedding_scale", 12.0, None),
        (DECODER, "qwen3.block_count", 2, "blk.2."),
        (DECODER, "tokenizer.ggml.pre", "llama-bpe", "llama-bpe"),
        (TTS, "llama.rope.dimension_count", 32, None),
        (AUDIO, "audio_pool_step", 2, None),
        (AUDIO, "encoder_layers", 1, "encoder.blocks.1."),
        (VISION, "clip.vision.image_mean", [0.5, 0.5, 0.4], None),
        (VISION, "clip.vision.image_std", [0.25] * 3, None),
        (VISION, "clip.use_gelu", False, None),
        (VISION, "clip.vision.image_size", 7, "no patch"),
        (VISION, "omni.max_slices", 0, None),
        (ESTIMATOR, "omni.guidance_rate", float("inf"), "guidance rate"),
    ],
)
def test_keys_that_would_change_a_result(edited, name, key, value, cause):
    message = refusal(edited, name, {key: value})
    assert name in message and (cause or key) in message


def test_a_made_up_splitter_needs_the_vocabulary_of_minicpm(edited, original):
    tokens = original(DECODER).keys["tokenizer.ggml.tokens"][0]
    keys = {"tokenizer.ggml.tokens": [token.replace("<|listen|>", "<|x|>") for token in tokens]}
    assert edited(DECODER, keys | {"tokenizer.ggml.pre": "default"}).tokenize("Hi").size
    assert "'novel'" in refusal(edited, DECODER, keys | {"tokenizer.ggml.pre": "novel"})


def test_a_key_that_occurs_twice(folder, original, load):
    def with_second(value):
        original(AUDIO).write(folder / AUDIO, {"encoder_attention_headz": (value, Value.UINT32)})
        (folder / AUDIO).write_bytes((folder / AUDIO).read_bytes().replace(b"_headz", b"_heads"))
        return load(folder, **only(AUDIO))

    with_second(2)
    assert "encoder_attention_heads occurs twice" in refusal(with_second, 4)


@pytest.mark.parametrize(
    "reshape",
    [
        np.squeeze,
        lambda values: values[None],
        lambda values: values[..., None],
        lambda values: values[:, None],
    ],
    ids=["dropped", "first", "last", "inside"],
)
@pytest.mark.parametrize("name", FILES)
def test_dimensions_of_size_1(edited, original, wanted, name, reshape):
    tensors = {key: reshape(values) for key, values in original(name).tensors.items()}
    assert np.array_equal(result(edited(name, tensors=tensors), name), wanted(name))


@pytest.mark.parametrize(
    ("name", "tensor", "change"),
    [
        (DECODER, "blk.1.ffn_down.weight", np.transpose),
        (CONFORMER, "encoders.0.self_attn.pos_bias_v", np.transpose),
        (VOCODER, "source_downs.0.weight", lambda values: values[..., 2:]),
        (VISION, "v.position_embd.weight", lambda values: values[1:]),
    ],
)
def test_other_dimensions_count(edited, original, name, tensor, change):
    changed = np.ascontiguousarray(change(original(name).tensors[tensor]))
    assert re.search("has the shape|square", refusal(edited, name, tensors={tensor: changed}))


def iq4(rows):
    return np.zeros((rows, 136), np.uint8), Type.IQ4_XS


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        (TTS, {"token_embd.weight": iq4(3), "projector_spk.linear1.weight": np.ones((2, 2))}),
        (TTS, {"projector_spk.linear2.bias": None, "token_embd.weight": None}),
        (VISION, {"resampler.pos_embed_k": iq4(1), "v.position_ids": np.arange(9)}),
        (VISION, {"resampler.pos_embed_k": None, "v.blk.7.ln1.weight": ONES}),
        (DECODER, {"note.weight": np.zeros((0, 4), np.float32), "rope_freqs.weight": ONES[:64]}),
        (VOCODER, {"resblocks.0.num_batches_tracked": np.array(1), "stft_window": ONES}),
    ],
)
def test_tensors_that_are_never_read(edited, wanted, name, tensors):
    assert np.array_equal(result(edited(name, tensors=tensors), name), wanted(name))


def test_an_unsupported_type_that_is_read(edited):
    message = refusal(edited, DECODER, tensors={"blk.1.attn_q.weight": iq4(512)})
    assert "blk.1.attn_q.weight has the unsupported GGUF type 23" in message


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (DECODER, "blk.1.attn_norm.bias"),
        (DECODER, "blk.0.post_attention_norm.weight"),
        (DECODER, "blk.0.attn_q.weight.lora_a"),
        (DECODER, "blk.2.ffn_up.scale"),
        (DECODER, "output_norm.bias"),
        (DECODER, "position_embd.weight"),
        (TTS, "blk.0.attn_q_norm.weight"),
        (TTS, "emb_code.1.weight"),
        (TTS, "head_code.0.bias"),
        (VISION, "v.pre_ln.weight"),
        (VISION, "v.blk.0.ls1.weight"),
        (CONFORMER, "encoders.0.conv_module.norm.weight"),
        (ESTIMATOR, "estimator.blocks.9.mlp.fc1.bias"),
        (VOCODER, "resblocks.9.convs1.0.bias"),
    ],
)
def test_weights_that_would_be_ignored(edited, name, tensor):
    assert f"{name}: tensor {tensor} has no place" in refusal(edited, name, tensors={tensor: ONES})


def test_rope_factors(edited):
    assert "RoPE scaling" in refusal(edited, DECODER, tensors={"rope_freqs.weight": 2 * ONES[:64]})


@pytest.mark.parametrize(
    ("name", "tensor"), [(DECODER, "blk.1.attn_v.bias"), (VISION, "resampler.proj.bias")]
)
def test_a_bias_that_minicpm_lacks_is_applied(edited, wanted, name, tensor):
    assert np.array_equal(result(edited(name, tensors={tensor: 0 * ONES}), name), wanted(name))
    assert not np.allclose(result(edited(name, tensors={tensor: ONES}), name), wanted(name))


@pytest.mark.parametrize("name", FILES)
def test_no_missing_tensor_goes_unnoticed(folder, tiny_folder, original, name):
    """One tensor of each kind is hidden, by a change to its name. No `output` means a tied head."""
    unread = r"projector_spk|pos_embed_k|^output\.weight" + ("|token_embd" if name == TTS else "")
    tensors = [each for each in original(name).tensors if not re.search(unread, each)]
    kinds = {
        re.sub(r"(blk|blocks|encoders|convs.|activations.)\.\d", "", each): each for each in tensors
    }
    data = (tiny_folder / name).read_bytes()
    (folder / name).unlink()
    (folder / name).write_bytes(data)
    device, parts = runtime.Device("cpu", True, True, 1), only(name)
    decoder = str(folder / DECODER) if name == DECODER else ""
    flags = parts["vision"], parts["audio"], parts["speech"], False
    with (folder / name).open("r+b", buffering=0) as file:
        for tensor in kinds.values():
            place = data.index(len(tensor).to_bytes(8, "little") + tensor.encode()) + 8
            file.seek(place), file.write(b"~")
            assert name in refusal(runtime.Model, device, str(folder), decoder, *flags), tensor
            file.seek(place), file.write(data[place : place + 1])


def test_the_published_headers_load(tmp_path, original):
    """Files with every published key and tensor, but holes for values and a small vocabulary."""
    types = {"u32": Value.UINT32, "i32": Value.INT32, "f32": Value.FLOAT32}
    words = original(DECODER).keys
    for path in (kit.whole_kit() / "gguf-layout").glob("*.json"):
        layout = json.loads(path.read_text())
        if "tensors" not in layout or "file" not in layout:
            continue
        target = tmp_path / layout["file"]
        target.parent.mkdir(exist_ok=True)
        writer = gguf.GGUFWriter(target, "")
        writer.kv_data[0].clear()
        for key, (kind, value) in layout["metadata"].items():
            if not isinstance(value, dict):
                writer.add_key_value(key, value, types.get(kind) or Value.get_type(value))
            elif key in words:
                writer.add_key_value(key, *words[key])
        size = 0
        for tensor, (extents, kind) in layout["tensors"].items():
            block, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
            count = int(np.prod(extents)) // block * block_bytes
            writer.add_tensor_info(tensor, extents[::-1], np.float32, count, Type[kind])
            size += writer.ggml_pad(count, 32)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        os.truncate(target, writer.ggml_pad(target.stat().st_size, 32) + size)
    for quant in ("F16", "Q4_K_M"):
        decoder = tmp_path / f"MiniCPM-o-4_5-{quant}.gguf"
        model = planning.rehearse(bytes(tmp_path), bytes(decoder), False, True)
        assert model.has_speech and model.has_audio and model.has_prompt_cache
    assert planning.cached_voice(runtime.GgufFile(bytes(tmp_path / PROMPT_CACHE), "")) == (151, 5)


def test_a_voice_of_the_length_of_openbmbs_longest_clip(folder, tiny, load):
    """16.84 s make 421 speech tokens, in a voice or in a prompt cache."""
    voice = omni.Voice(np.arange(421), noise("mel", 842, 80), noise("embedding", 192))
    write_prompt_cache(folder / PROMPT_CACHE, tiny, voice, 1)
    want = probe.vocode_windows(tiny._native, [1, 2, 3], [3], voice._prompt(), 0, 1)
    assert kit.relative_error(result(load(folder, **only(VOCODER)), PROMPT_CACHE), want) < 1e-4

    Contents(folder / PROMPT_CACHE).write(folder / PROMPT_CACHE, {"mtmd.prompt_cache.version": 3})
    assert "version is 3" in refusal(result, load(folder, **only(VOCODER)), PROMPT_CACHE)
