"""The synthetic models. test_convert_layout.py compares the full one's shapes with the real set."""

import shutil

import gguf
import kit
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from omni_cpp._native import blocks
from omni_cpp.convert import convert, recipe, synthetic
from omni_cpp.convert.noise import Noise
from omni_cpp.errors import ModelError


def test_tiny_is_the_converted_tiny_checkpoint(tmp_path):
    recipe.make_checkpoint(recipe.TINY_PROFILE, tmp_path / "checkpoint")
    want = convert(tmp_path / "checkpoint", tmp_path / "want", quant="F16", progress=False)
    got = synthetic.build("tiny", tmp_path / "got", progress=False)
    assert got == tmp_path / "got" / want.name
    for path in want.parent.rglob("*.*"):
        assert (got.parent / path.relative_to(want.parent)).read_bytes() == path.read_bytes()


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(ModelError, match="'huge'; choose tiny or full"):
        synthetic.build("huge", tmp_path)


@pytest.mark.parametrize(
    ("shape", "stored"),
    [
        ((7,), Type.F32),
        ((1001, 1153), Type.F16),
        ((4099, 96), Type.Q8_0),
        ((1100, 1024), Type.Q4_K),
    ],
)
def test_noise_written_straight_equals_noise_encoded_whole(shape, stored):
    noise = Noise(shape, "name", mean=0.5, deviation=0.1)
    straight = np.concatenate(list(noise.encoded_pieces(stored)))
    np.testing.assert_array_equal(straight, blocks.quantize(noise.whole(), stored.value))
    np.testing.assert_array_equal(noise.read(3, 7), noise.whole().reshape(-1)[3:7])


def test_noise_has_its_mean_and_deviation_and_no_two_rows_alike():
    values = Noise((4096, 768), "name", mean=2, deviation=0.25).whole()
    assert (values.mean(), values.std()) == pytest.approx((2, 0.25), rel=0.01)
    assert len({row.tobytes() for row in values}) == len(values)


def test_the_full_vocabulary_has_the_real_size_and_no_token_twice():
    tokens = synthetic.plan_full()[-1].keys["tokenizer.ggml.tokens"]
    assert len(set(tokens)) == len(tokens) == 151_748
    assert [tokens[index] for index in (128_244, 151_645, 151_705)] == [
        "<unk>",
        "<|im_end|>",
        "<|listen|>",
    ]


@pytest.mark.slow
def test_full_is_written_as_planned_with_well_scaled_values(tmp_path):
    folder = tmp_path / "full"
    try:
        assert synthetic.build("full", folder, progress=False).name == "MiniCPM-o-4_5-Q4_K_M.gguf"
        for plan in synthetic.plan_full():
            tensors = gguf.GGUFReader(folder / plan.path).tensors
            assert [tensor.name for tensor in tensors] == list(plan.entries)
            for tensor in tensors:
                source = plan.entries[tensor.name].tensor
                if isinstance(source, Noise):
                    # The end of a tensor shows a slip anywhere before it.
                    got = gguf.dequantize(tensor.data[-1:], tensor.tensor_type).reshape(-1)
                    want = source.read(source.size - got.size, source.size)
                    assert kit.relative_error(got, want) < 1.2 / 16, tensor.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)
