"""Adapters that PEFT itself saves, against what it computes with them."""

import kit
import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp._native import probe
from omni_cpp.convert import convert
from omni_cpp.convert.lora import read_adapter
from omni_cpp.convert.tensors import Weights

pytestmark = pytest.mark.trained

TEXT_ONLY = {"vision": False, "audio": False, "speech": False}
ALL_LINEAR = {"target_modules": "all-linear"}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}


def trained_adapter(model, folder, safetensors=True, **settings):
    """Noise in every trainable parameter stands for training."""
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safetensors)
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "tied", "settings"),
    [
        ("Qwen3", False, ALL_LINEAR),
        ("Llama", True, ALL_LINEAR | {"use_rslora": True, "safetensors": False}),
        ("Llama", False, ALL_LINEAR | {"use_dora": True}),
        ("Qwen3", False, ALL_LINEAR | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("Qwen3", True, TABLES),
        ("Qwen3", False, TABLES | {"use_dora": True}),
        (
            "Qwen3",
            False,
            ALL_LINEAR
            | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 40}},
        ),
    ],
)
def test_logits_agree_with_peft(tmp_path, kind, tied, settings):
    import torch
    import transformers
    from checkpoints import make_checkpoint

    folder, tokens = tmp_path / "Little", list(range(100, 124))
    make_checkpoint(folder, kind.lower())  # for its tokenizer
    for path in list(folder.glob("model*")):
        path.unlink()
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        initializer_range=0.1,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    base = getattr(transformers, f"{kind}ForCausalLM")(config).half().float()
    base.save_pretrained(folder)
    with torch.no_grad():
        plain = base(torch.tensor([tokens])).logits[0, -1].numpy()
        model = trained_adapter(base, tmp_path / "adapter", **settings)
        want = model(torch.tensor([tokens])).logits[0, -1].numpy()
    assert kit.relative_error(plain, want) > 0.05

    for source in (folder, convert(folder, tmp_path / "gguf", quant="F16", progress=False)):
        ours = omni.Model.load(
            source, quant="F16", lora=tmp_path / "adapter", precision="exact", **TEXT_ONLY
        )
        got = probe.Decoder(ours._native, 32).feed(tokens, 0)[0].reshape(-1)
        assert kit.relative_error(got, want) < 3e-3  # the merged matrices are rounded to F16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["conv1", "patch_embedding", "fc1", "attn"], "bias": "all"},
        {"target_modules": ["conv1", "patch_embedding", "fc1"], "use_dora": True},
        {"target_modules": ["fc1"], "lora_bias": True, "modules_to_save": ["attn"]},
    ],
)
def test_the_towers_kinds_of_layer_merge_as_in_peft(tmp_path, settings):
    from torch import nn

    model = nn.ModuleDict(
        {
            "apm": nn.ModuleDict({"conv1": nn.Conv1d(5, 6, 3), "fc1": nn.Linear(6, 7)}),
            "vpm": nn.ModuleDict({"patch_embedding": nn.Conv2d(3, 6, 2, 2)}),
            "resampler": nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2)}),
        }
    )
    got = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    want = trained_adapter(model, tmp_path, **settings).merge_and_unload().state_dict()
    changes = read_adapter(tmp_path).changes(Weights.from_arrays(got).tensors, tied=False)
    got |= {name: tensor.whole() for name, tensor in changes.items()}
    assert changes and got.keys() == want.keys()
    for name, tensor in want.items():
        np.testing.assert_allclose(got[name], tensor.numpy(), atol=1e-6, err_msg=name)
