"""Text-only checkpoints become one standard llama.cpp file."""

import ctypes
import json

import gguf
import numpy as np
import pytest
from checkpoints import CHATML, HEAD_SIZE, make_checkpoint

from omni_cpp.convert import convert
from omni_cpp.errors import ModelError


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(("model_type", "tied"), [("llama", True), ("qwen3", False)])
def test_one_standard_file_is_written(tmp_path, model_type, tied):
    source = make_checkpoint(tmp_path / "Little", model_type, tied=tied)
    path = convert(tmp_path / "Little", tmp_path / "out", quant="F16", progress=False)
    assert list((tmp_path / "out").glob("[!.]*")) == [path] == [tmp_path / "out/Little-F16.gguf"]

    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    assert keys["general.architecture"] == model_type
    assert keys[f"{model_type}.rope.freq_base"] == 5000
    assert keys["tokenizer.ggml.pre"] == "qwen2"
    assert keys["tokenizer.chat_template"] == CHATML
    assert keys["tokenizer.ggml.tokens"][keys["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert keys["tokenizer.ggml.token_type"][-5:] == [3, 5, 5, 5, 5]

    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert ("output.weight" in tensors) == (not tied)
    assert ("blk.0.attn_q_norm.weight" in tensors) == (model_type == "qwen3")
    for name in "qkv":
        want = np.float16(source[f"model.layers.1.self_attn.{name}_proj.weight"])
        rows = np.arange(len(want))
        if model_type == "llama" and name != "v":
            place = rows % HEAD_SIZE
            rows += place // 2 + place % 2 * HEAD_SIZE // 2 - place
        np.testing.assert_array_equal(tensors[f"blk.1.attn_{name}.weight"], want[rows])


@pytest.mark.parametrize(
    ("quant", "width", "embedding", "plain", "sensitive"),
    [
        ("Q4_K_M", 256, "Q6_K", "Q4_K", "Q6_K"),
        ("Q4_K_M", 96, "Q8_0", "Q5_0", "Q8_0"),
        ("Q5_K_M", 96, "Q8_0", "Q5_1", "Q8_0"),
        ("Q6_K", 96, "Q8_0", "Q8_0", "Q8_0"),
        ("Q4_0", 96, "Q8_0", "Q4_0", "Q4_0"),
        ("Q4_K_M", 72, "F16", "F16", "F16"),
    ],
)
def test_rows_that_are_not_whole_blocks_fall_back(
    tmp_path, quant, width, embedding, plain, sensitive
):
    make_checkpoint(tmp_path / "model", "llama", width)
    types = tensor_types(convert(tmp_path / "model", tmp_path, quant=quant, progress=False))
    names = ("token_embd", "blk.1.attn_v", "blk.2.attn_v", "blk.1.ffn_down")
    assert [types[f"{name}.weight"] for name in names] == [embedding, plain, sensitive, quant[:4]]


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "qwen2"}, 'model_type is "qwen2"'),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling is .*llama3"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_type is "yarn"'),
        ("config.json", {"use_sliding_window": True}, "use_sliding_window is true"),
        ("config.json", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("tokenizer_config.json", {"chat_template": "[INST]"}, "chat template is not ChatML"),
        ("tokenizer_config.json", {"chat_template": None}, "chat template is missing"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "way of splitting text"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "way of splitting text"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, file, changes, cause):
    folder = tmp_path / "model"
    make_checkpoint(folder, "llama")
    (folder / "chat_template.jinja").unlink()
    edit_json(
        folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": CHATML}]
    )
    edit_json(folder / file, **changes)
    with pytest.raises(ModelError, match=cause):
        convert(folder, tmp_path / "out", progress=False)


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


@pytest.fixture(scope="module")
def smollm_q4(smollm, tmp_path_factory):
    return convert(smollm, tmp_path_factory.mktemp("smollm"), progress=False)


@pytest.mark.trained
@pytest.mark.slow
def test_llama_cpp_answers_with_our_smollm(smollm_q4):
    llama_cpp = pytest.importorskip("llama_cpp")
    assert smollm_q4.name == "SmolLM2-135M-Instruct-Q4_K_M.gguf"
    model = llama_cpp.Llama(str(smollm_q4), n_threads=1, n_threads_batch=1, verbose=False)
    assert model.metadata["tokenizer.ggml.pre"] == "smollm"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = model.create_chat_completion(question, temperature=0, max_tokens=100)["choices"][0]
    assert "Paris" in reply["message"]["content"]
    assert reply["finish_reason"] == "stop"


@pytest.mark.trained
@pytest.mark.slow
def test_llama_cpp_picks_the_same_types_for_smollm(smollm, smollm_q4, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    source, theirs = (
        convert(smollm, tmp_path, quant="F16", progress=False),
        tmp_path / "theirs.gguf",
    )
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), ctypes.byref(settings)) == 0
    assert tensor_types(smollm_q4) == tensor_types(theirs)
