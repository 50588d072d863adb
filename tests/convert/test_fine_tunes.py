"""Checkpoints as trainers leave them: what changes a result is refused, and nothing else."""

import json
import shutil

import gguf
import kit
import numpy as np
import pytest
from adapters import replace_weights, weights_of
from checkpoints import all_merges
from mock_hub import files_of
from probing import rewrite, second

import omni_cpp as omni
from omni_cpp.cli import main
from omni_cpp.convert import convert
from omni_cpp.convert.tensors import Weights
from omni_cpp.convert.token2wav import plan_token2wav
from omni_cpp.convert.torch_file import read_state_dict
from omni_cpp.convert.vocabulary import read_vocabulary
from omni_cpp.models.layout import TTS, VISION

LAYER = "llm.model.layers.0"


@pytest.fixture
def checkpoint(checkpoint_of, tmp_path):
    return shutil.copytree(checkpoint_of("tiny"), tmp_path / "checkpoint")


def edit(path, changes):
    """A key is a dotted path."""
    values = json.loads(path.read_bytes())
    for key, value in changes.items():
        section, (*parents, last) = values, key.split(".")
        for parent in parents:
            section = section[int(parent) if isinstance(section, list) else parent]
        section[last] = value
    path.write_text(json.dumps(values))


def converted(checkpoint):
    return convert(checkpoint, checkpoint.with_name("out"), quant="F16", progress=False).parent


def answers(model):
    question = [omni.Image(kit.MEDIA / "small.png"), second(0), "What is this?"]
    return model.chat(question, max_tokens=4, seed=0).tokens


@pytest.mark.parametrize("trainer", ["keeps the TTS weights", "drops them"])
def test_a_fine_tune_without_assets_chats_in_text(
    checkpoint, tiny, load, tmp_path, capsys, trainer
):
    shutil.rmtree(checkpoint / "assets")
    cause = "no speech, since its checkpoint lacks assets/token2wav/flow.pt"
    if trainer == "drops them":  # as LLaMA-Factory does
        edit(checkpoint / "config.json", {"init_tts": False})
        kept = {k: v for k, v in weights_of(checkpoint).items() if not k.startswith("tts.")}
        replace_weights(checkpoint, kept)
        cause = "no speech, since its checkpoint has no tts"

    for source in (checkpoint, converted(checkpoint)):
        model = load(source, quant="F16", precision="exact")
        assert answers(model) == answers(tiny)
    for ask in (
        lambda: model.chat("Hi", speak=True),
        lambda: model.say("Hi"),
        lambda: model.session("duplex"),
        lambda: model.vocode([1, 2, 3]),
    ):
        with pytest.raises(omni.Error, match=cause):
            ask()
    command = ["chat", "Hi", "-m", str(checkpoint), "--quant", "F16", "--max-tokens", "2"]
    assert main(command) == 0
    assert main([*command, "--speak", str(tmp_path / "reply.wav")]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_part_that_the_config_turns_off_says_so(checkpoint, load):
    edit(checkpoint / "config.json", {"init_vision": False})
    with pytest.raises(omni.Error, match=r"no vision, since .* sets init_vision to false"):
        answers(load(converted(checkpoint)))


def test_settings_that_change_nothing_give_the_same_files(checkpoint, tiny_folder):
    edit(
        checkpoint / "config.json",
        {
            "quantization_config": {},
            "rope_scaling": {"rope_type": "default"},
            "use_sliding_window": True,
            "sliding_window": None,
            "layer_types": ["full_attention"] * 3,
            "hidden_act": "swish",
            "vision_config.hidden_act": "gelu_new",
        },
    )
    normalizer = {"type": "Sequence", "normalizers": [{"type": "NFC"}]}
    edit(checkpoint / "tokenizer.json", {"normalizer": normalizer})
    assert files_of(converted(checkpoint)) == files_of(tiny_folder)


def test_tensors_and_tokens_that_are_never_used_do_not_matter(checkpoint, tiny, load):
    unused = ("tts.projector_spk.", "tts.model.embed_tokens.")
    arrays = {k: v for k, v in weights_of(checkpoint).items() if not k.startswith(unused)}
    arrays |= {
        "vpm.embeddings.position_ids": np.arange(9, dtype=np.int32),
        "apm.mask": np.ones(4, bool),
        "apm.layers.0.self_attn.k_proj.bias": np.ones(128, np.float32),
        f"{LAYER}.self_attn.rotary_emb.inv_freq": np.ones(64, np.float32),
        "v_head.summary.weight": np.ones((1, 256), np.float32),
    }
    # A layer beyond the config's count is not built.
    arrays |= {k.replace(".0.", ".3."): v for k, v in arrays.items() if k.startswith(LAYER)}
    replace_weights(checkpoint, arrays)
    edit(checkpoint / "tokenizer_config.json", {"pad_token": "[PAD]", "eos_token": None})
    model = load(converted(checkpoint), precision="exact")
    assert answers(model) == answers(tiny)
    forced = tiny.tokenize("Hello").tolist()
    spoken = []
    for each in (model, tiny):
        with each.session("duplex", seed=0, context=256) as call:
            call.prefill(second(0))
            speak = each.tokenize("<|speak|>", special=True).tolist()
            events = call.generate(force_tokens=speak + forced)
            spoken.append([x.tokens for x in events if isinstance(x, omni.Speech)])
    assert spoken[0] == spoken[1] != []


def test_a_trainers_counters_in_token2wav_are_left_out(checkpoint):
    extras = {"steps": np.array(7), "placeholder": np.zeros(0)}
    flow, hift = (
        Weights.from_arrays(read_state_dict(checkpoint / f"assets/token2wav/{name}.pt") | extras)
        for name in ("flow", "hift")
    )
    assert not any(plan.entries.keys() & extras for plan in plan_token2wav(flow, hift, 0.7))


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.q_proj.bias",
        f"{LAYER}.mlp.up_proj.weight_scale",
        f"{LAYER}.mlp.up_proj.lora_A.default.weight",
        "llm.lm_head.bias",
        "resampler.kv_proj.bias",
        "tts.model.layers.1.mlp.down_proj.bias",
    ],
)
def test_a_tensor_that_would_change_a_layer_is_refused(checkpoint, name):
    replace_weights(checkpoint, weights_of(checkpoint) | {name: np.ones(4, np.float32)})
    with pytest.raises(omni.ModelError, match=f"has {name}, which"):
        converted(checkpoint)


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("config.json", "num_hidden_layers", 4, "no tensor llm.model.layers.3"),
        ("config.json", "vision_config.num_hidden_layers", 9, "no tensor vpm.encoder.layers.2"),
        ("config.json", "audio_config.encoder_layers", 3, "no tensor apm.layers.2"),
        ("config.json", "tts_config.num_hidden_layers", 3, "no tensor tts.model.layers.2"),
        ("config.json", "layer_types", ["sliding_attention"] * 3, "layer_types is"),
        ("config.json", "tts_config.normalize_projected_hidden", None, "hidden is missing"),
        ("config.json", "tts_config.condition_type", None, "condition_type is missing"),
        ("preprocessor_config.json", "slice_mode", False, "slice_mode is false"),
        ("tokenizer.json", "normalizer", {"type": "Lowercase"}, "way of splitting text"),
        ("tokenizer.json", "model.end_of_word_suffix", "</w>", "end_of_word_suffix is"),
        ("tokenizer.json", "added_tokens.1.rstrip", True, "rstrip is true"),
    ],
)
def test_a_setting_that_would_change_a_result_is_refused(checkpoint, file, key, value, cause):
    edit(checkpoint / file, {key: value})
    with pytest.raises(omni.ModelError, match=cause):
        converted(checkpoint)


def test_the_processors_settings_are_found_where_transformers_5_saves_them(checkpoint):
    (checkpoint / "preprocessor_config.json").unlink()
    (checkpoint / "processor_config.json").write_text('{"image_processor": {"max_slice_nums": 4}}')
    assert gguf.GGUFReader(converted(checkpoint) / VISION).fields["omni.max_slices"].contents() == 4


def test_a_short_merges_txt_is_completed():
    folder = kit.whole_kit() / "profiles/tokenizer-official"
    assert len((folder / "merges.txt").read_bytes().splitlines()) < 140_000
    want = all_merges(json.loads((folder / "vocab.json").read_bytes()))
    assert read_vocabulary(folder).merges == want and len(want) == 151_387


def test_the_attention_type_when_nothing_names_it(checkpoint, tiny_folder, tmp_path, load):
    """A checkpoint gets the default of OpenBMB's code, and a GGUF file that of their model."""

    def speech(folder):
        with load(folder, precision="exact").session("streaming", speak=True, seed=0) as turn:
            turn.prefill("Hi")
            events = turn.generate(force_tokens=list(range(100, 125)), max_tokens=25)
            return [x.tokens for x in events if isinstance(x, omni.Speech)]

    key = "omni.attention_type"
    edit(checkpoint / "config.json", {"tts_config.attention_type": None})
    assert (
        gguf.GGUFReader(converted(checkpoint) / TTS).fields[key].contents() == "sliding_recompute"
    )
    published = shutil.copytree(tiny_folder, tmp_path / "published")
    rewrite(published / TTS, published / TTS, lambda keys: {k: keys[k] for k in keys if k != key})
    assert speech(published) == speech(tiny_folder) != speech(tmp_path / "out")
