"""PEFT adapters, merged into a checkpoint or into GGUF files."""

import json
import re
import shutil

import gguf
import kit
import numpy as np
import pytest
from adapters import (
    factors,
    replace_weights,
    save_adapter,
    save_tensors,
    split_decoder,
    weights_of,
)
from checkpoints import make_checkpoint
from probing import noise

import omni_cpp as omni
from omni_cpp._native import probe
from omni_cpp.cli import main
from omni_cpp.convert import convert, merge, recipe
from omni_cpp.convert.lora import read_adapter
from omni_cpp.convert.tensors import Weights
from omni_cpp.models import ALL_PARTS, cache, locate

DECODER = "MiniCPM-o-4_5-F16.gguf"
UP = "llm.model.layers.1.mlp.up_proj"
UPDATE = factors(UP, (512, 256))
TEXT_ONLY = {"vision": False, "audio": False, "speech": False}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_CPP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def weights(checkpoint_of):
    return weights_of(checkpoint_of("tiny"))


@pytest.fixture
def changes(weights, tmp_path):
    def merged(tensors, **config):
        adapter = read_adapter(save_adapter(tmp_path / "adapter", tensors, **config))
        found = adapter.changes(Weights.from_arrays(weights).tensors, tied=False)
        return {name: tensor.whole() for name, tensor in found.items()}

    return merged


def product(tensors, module=UP):
    up, down = (np.float64(tensors[f"{module}.lora_{x}.weight"]) for x in "BA")
    return np.tensordot(up, down, 1)


def tensors_in(folder):
    return {
        (path.relative_to(folder).as_posix(), each.name): gguf.dequantize(
            each.data, each.tensor_type
        )
        for path in folder.rglob("*.gguf")
        for each in gguf.GGUFReader(path).tensors
    }


def logits(model):
    return probe.Decoder(model._native, 40).feed(range(100, 140), 0)[0]


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"alpha_pattern": {"gate_proj": 1, r"layers\.1\.mlp\.up_proj": 2}}, 0.5),
        ({"r": 16, "rank_pattern": {"up_proj": 4}, "alpha_pattern": {"p_proj": 1}}, 2),
    ],
)
def test_the_scale(changes, weights, config, scale):
    got = changes(UPDATE, **config)
    assert list(got) == [f"{UP}.weight"]
    want = weights[f"{UP}.weight"] + scale * product(UPDATE)
    assert kit.relative_error(got[f"{UP}.weight"], want) < 1e-6


def test_dora_gives_each_row_its_trained_length(changes, weights):
    lengths = 1 + np.abs(noise("lengths", 512))
    got = changes(UPDATE | {f"{UP}.lora_magnitude_vector": lengths}, use_dora=True)
    rows = weights[f"{UP}.weight"] + 2 * product(UPDATE)
    want = rows * (lengths / np.linalg.norm(rows, axis=1))[:, None]
    assert kit.relative_error(got[f"{UP}.weight"], want) < 1e-6


def test_other_spellings_give_the_same_weights(changes):
    want = changes(UPDATE)
    for old, new in (("llm.", ""), (".weight", ".default.weight")):
        got = changes({name.replace(old, new): array for name, array in UPDATE.items()})
        np.testing.assert_equal(got, want)


def test_an_adapter_in_a_bin_file(tmp_path):
    folder = save_adapter(tmp_path / "adapter", UPDATE)
    (folder / "adapter_model.safetensors").unlink()
    specs = {name: {"shape": x.shape, "mean": 0, "std": 1} for name, x in UPDATE.items()}
    recipe.write_torch_state_dict(folder / "adapter_model.bin", specs, seed=0)
    for name, tensor in read_adapter(folder).tensors.items():
        assert np.array_equal(tensor.whole(), recipe.widen(recipe.bfloat16_bits(name, specs[name])))
        del specs[name]
    assert not specs


def test_gguf_files_and_the_checkpoint_get_the_same_update_in_every_tensor(
    checkpoint_of, tiny_folder, weights, tmp_path
):
    """The expected files are converted from a checkpoint that this test has merged by itself."""
    tensors, towers, want = {}, {}, dict(weights)
    for name, array in weights.items():
        module = name.removesuffix(".weight").removesuffix(".in_proj_weight")
        if re.match(r"tts\.(head_code|projector_spk|model\.embed)", name):
            continue
        if array.ndim > 1 and module != name:
            tensors |= factors(module, array.shape)
            want[name] = np.float32(array + 2 * product(tensors, module))
        else:  # as `modules_to_save` and SWIFT's `lora_llm` store them
            want[name] = array + 0.1 * noise(name, *array.shape)
            (towers if name.startswith("vpm.") else tensors)[name] = want[name]
    adapter = save_adapter(tmp_path / "adapter", tensors)
    save_tensors(
        adapter / "vit.safetensors", {f"base_model.model.{k}": v for k, v in towers.items()}
    )
    merged = shutil.copytree(checkpoint_of("tiny"), tmp_path / "merged")
    replace_weights(merged, want)
    expected = tensors_in(convert(merged, tmp_path / "want", quant="F16", progress=False).parent)

    for source in (checkpoint_of("tiny"), tiny_folder):
        got = tensors_in(locate(source, "F16", ALL_PARTS, lora=adapter).folder)
        assert got.keys() == expected.keys()
        for key, values in expected.items():
            assert kit.relative_error(got[key], values) < 2**-10, key  # one F16 rounding


def test_a_small_update_survives_in_a_quantized_decoder(folder_of, tmp_path, load):
    folder, small = folder_of("tiny", "Q4_K_M"), factors(UP, (512, 256), size=0.015)
    adapter = save_adapter(tmp_path / "adapter", small)
    before, after = tensors_in(folder), tensors_in(locate(folder, None, [], lora=adapter).folder)
    changed = [key for key in before if not np.array_equal(before[key], after[key])]
    assert [name for _, name in changed] == ["blk.1.ffn_up.weight"]
    # It is a sixteenth of Q4_K's step, so rounding to Q4_K again would leave next to none of it.
    assert kit.relative_error(after[changed[0]] - before[changed[0]], 2 * product(small)) < 0.4
    for precision in ("exact", "fast"):
        got, base = (logits(load(folder, lora=x, precision=precision)) for x in (adapter, None))
        assert 0 < kit.relative_error(got, base) < 0.1


def test_it_is_merged_once_and_again_when_it_changes(tiny_folder, tiny, tmp_path, load, capsys):
    adapter = save_adapter(tmp_path / "adapter", UPDATE)
    first = logits(load(tiny_folder, lora=adapter, precision="exact", **TEXT_ONLY))
    assert kit.relative_error(first, logits(tiny)) > 1e-3
    capsys.readouterr()
    (adapter / "trainer_state.json").write_text("{}")
    model = load(tiny_folder / DECODER, lora=adapter / "adapter_config.json", precision="exact")
    assert np.array_equal(logits(model), first)
    assert np.array_equal(model.vocode([1, 2, 3]), tiny.vocode([1, 2, 3]))
    assert len(cache.entries()) == 1 and not capsys.readouterr().err
    save_adapter(adapter, UPDATE, lora_alpha=16)
    assert not np.array_equal(logits(load(tiny_folder, lora=adapter, precision="exact")), first)


def test_all_the_splits_of_a_decoder_are_merged(tiny_folder, tmp_path, load):
    adapter = save_adapter(tmp_path / "adapter", UPDATE)
    splits = split_decoder(tiny_folder / DECODER, tmp_path / "splits")
    want = logits(load(tiny_folder, lora=adapter, **TEXT_ONLY))
    blob = shutil.copy(tiny_folder / DECODER, tmp_path / "sha256-0f")  # a name that says nothing
    for source in (splits[0].parent, splits[1], blob):
        assert np.array_equal(logits(load(source, lora=adapter, **TEXT_ONLY)), want)


def test_the_commands_take_an_adapter(checkpoint_of, tiny_folder, tmp_path, load, capsys):
    adapter = save_adapter(tmp_path / "adapter", factors(UP, (512, 256), size=0.5))
    want = load(tiny_folder, lora=adapter).chat("Hi", max_tokens=8, seed=0).tokens
    assert want != load(tiny_folder).chat("Hi", max_tokens=8, seed=0).tokens
    flags = ["--lora", str(adapter), "--quant", "F16"]
    for number, source in enumerate((checkpoint_of("tiny"), tiny_folder)):
        assert main(["convert", str(source), str(tmp_path / str(number)), *flags]) == 0
        assert load(tmp_path / str(number)).chat("Hi", max_tokens=8, seed=0).tokens == want
    assert main(["convert", str(checkpoint_of("tiny")), str(tmp_path / "1"), "--quant", "F16"]) == 1
    assert main(["convert", str(tmp_path / "1"), str(tmp_path / "1"), "--force", *flags]) == 1
    capsys.readouterr()
    chat = ["chat", "Hi", "-m", str(tiny_folder), "--max-tokens", "8", "--seed", "0", "--json"]
    assert main([*chat, "--device", "cpu", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == want


@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens"])
def test_a_tied_output_matrix_is_untied(tmp_path, module):
    table = make_checkpoint(tmp_path / "Little", "llama")["model.embed_tokens.weight"]
    trained = noise("trained", *table.shape)
    adapter = save_adapter(tmp_path / "adapter", {f"{module}.weight": trained})
    plain = convert(tmp_path / "Little", tmp_path / "plain", quant="F16", progress=False)
    for decoder in (
        convert(tmp_path / "Little", tmp_path / "a", quant="F16", lora=adapter, progress=False),
        merge([plain], adapter, tmp_path / "b", progress=False),
    ):
        got = tensors_in(decoder.parent)
        pair = [got[decoder.name, f"{name}.weight"] for name in ("output", "token_embd")]
        np.testing.assert_equal(
            pair, np.float16([trained, table][:: 1 if module == "lm_head" else -1])
        )


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (UPDATE, {"peft_type": "OFT"}, 'peft_type is "OFT"'),
        (UPDATE, {"init_lora_weights": "pissa_niter_4"}, 'init_lora_weights is "pissa_niter_4"'),
        (UPDATE, {"alora_invocation_tokens": [7]}, "alora_invocation_tokens is [7]"),
        (UPDATE, {"layer_replication": [[0, 2]]}, "layer_replication is"),
        (UPDATE, {"use_dora": True}, f"lacks {UP}.lora_magnitude_vector"),
        (UPDATE, {"r": 8}, f"{UP}.lora_A.weight has shape [4, 256], where [8, 256]"),
        (UPDATE, {"alpha_pattern": {"(": 1}}, "alpha_pattern is"),
        ({}, {}, "holds no tensors"),
        (dict([*UPDATE.items()][:1]), {}, f"lacks {UP}.lora_B.weight"),
        (UPDATE | {f"{UP}.lora_E": np.ones(4)}, {}, f"changes {UP}.lora_E"),
        (UPDATE | {f"{UP}.lora_B.bias": np.ones(512)}, {}, f"changes {UP}.bias"),
        (factors(UP, (640, 256)), {}, f"{UP}.lora_B.weight has shape [640, 4]"),
        (factors("llm.model.layers.9.mlp.up_proj", (512, 256)), {}, "changes llm.model.layers.9"),
        (factors("tts.head_code.0", (6562, 128)), {}, "changes tts.head_code.0.weight"),
        ({"llm.lm_head.weight": np.ones((520, 256))}, {}, "lm_head.weight has shape [520, 256]"),
        ({k: v * np.nan for k, v in UPDATE.items()}, {}, "blk.1.ffn_up.weight .* size nan"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(
    checkpoint_of, tiny_folder, tmp_path, tensors, config, cause
):
    adapter = save_adapter(tmp_path / "adapter", tensors, **config)
    for source in (checkpoint_of("tiny"), tiny_folder):
        with pytest.raises(omni.ModelError, match=cause.replace("[", r"\[")):
            locate(source, "F16", ALL_PARTS, lora=adapter)
    assert not cache.entries()


def test_an_adapter_with_new_tokens_is_refused(checkpoint_of, tiny_folder, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", UPDATE)
    settings = json.loads((checkpoint_of("tiny") / "tokenizer_config.json").read_bytes())
    settings["added_tokens_decoder"]["508"] = {"content": "<|wink|>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    for source in (checkpoint_of("tiny"), tiny_folder):
        with pytest.raises(omni.ModelError, match=r"has '<\|wink\|>' at id 508"):
            locate(source, "F16", ALL_PARTS, lora=adapter)


def test_a_wrong_folder_is_named(tiny_folder, tmp_path):
    adapter = save_adapter(tmp_path / "checkpoint-100", UPDATE)
    for source, lora, cause in (
        (tiny_folder, tmp_path, "no adapter_config.json.*such as .*checkpoint-100"),
        (tiny_folder, tmp_path / "nothing", "no such folder"),
        (adapter, None, "it is an adapter"),
    ):
        with pytest.raises(omni.ModelError, match=cause):
            omni.Model.load(source, lora=lora)


def test_an_adapter_beside_a_checkpoint_is_not_ignored(checkpoint_of, tiny, tmp_path, load):
    folder = shutil.copytree(checkpoint_of("tiny"), tmp_path / "tuned")
    load(folder, quant="F16")  # a conversion from before the training must not serve
    save_adapter(folder, UPDATE)
    for lora in (None, save_adapter(tmp_path / "other", UPDATE)):
        with pytest.raises(omni.ModelError, match="lies beside the weights"):
            load(folder, quant="F16", lora=lora)
    model = load(folder, quant="F16", lora=folder, precision="exact")
    assert kit.relative_error(logits(model), logits(tiny)) > 1e-3


def test_a_servers_replicas_get_the_adapter_and_the_revision(tmp_path, monkeypatch):
    from omni_cpp.serve.deploy import cluster

    monkeypatch.chdir(tmp_path)
    save_adapter(tmp_path / "adapter", UPDATE)
    given = []
    monkeypatch.setattr(cluster, "serve", lambda x, _: given.append(cluster._with_full_paths(x)))
    assert main(["serve", "--ray", "--lora", "adapter", "--revision", "v2"]) == 0
    assert (given[0].load["lora"], given[0].load["revision"]) == (str(tmp_path / "adapter"), "v2")
