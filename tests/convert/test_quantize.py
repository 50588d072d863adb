"""The native encoders, read back by the `gguf` package."""

import ctypes
from pathlib import Path

import gguf
import kit
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from omni_cpp._native import blocks
from omni_cpp.errors import Error

# The bits of a level, and the values that share a scale.
FORMATS = {
    Type.Q8_0: (8, 32),
    Type.Q4_0: (4, 32),
    Type.Q4_1: (4, 32),
    Type.Q5_0: (5, 32),
    Type.Q5_1: (5, 32),
    Type.Q4_K: (4, 32),
    Type.Q5_K: (5, 32),
    Type.Q6_K: (6, 16),
}
WITH_OFFSET = (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
each_format = pytest.mark.parametrize("stored", FORMATS, ids=lambda stored: stored.name)


def round_trip(values, stored):
    return gguf.dequantize(blocks.quantize(values, stored.value), stored).reshape(values.shape)


def weights(kind, count=1 << 16):
    generator = np.random.default_rng(1)
    draws = (
        generator.standard_t(4, count) if kind == "heavy tails" else generator.normal(size=count)
    )
    # The steps of small K blocks are subnormal in F16.
    return np.float32(draws * (0.002 if kind == "small" else 0.02))


def plain_rounding(values, stored):
    """Each group spread evenly over the levels, with exact scales and no search."""
    bits, size = FORMATS[stored]
    groups = values.reshape(-1, size)
    if stored in WITH_OFFSET:
        low = groups.min(axis=1, keepdims=True)
        step = np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    else:
        low, step = 0, np.abs(groups).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    return (np.round((groups - low) / step) * step + low).reshape(-1)


@each_format
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "small"])
def test_the_search_beats_plain_rounding(stored, kind):
    values = weights(kind)
    limit = kit.relative_error(plain_rounding(values, stored), values)
    if stored == Type.Q8_0:  # no search, and its scale is rounded to F16
        limit *= 1.01
    assert kit.relative_error(round_trip(values, stored), values) < limit


@each_format
def test_every_value_lands_in_its_own_place(stored):
    # Groups of different sizes and centres, so that a misplaced scale or bit is far off.
    bits, size = FORMATS[stored]
    generator = np.random.default_rng(2)
    spans = generator.uniform(0.3, 1, (256, 1))
    values = np.float32(
        spans * generator.uniform(-1, generator.uniform(0, 1, (256, 1)), (256, size))
    )
    level = 2 * spans / (2**bits - 1)
    assert (np.abs(round_trip(values, stored) - values) <= 1.5 * level).all()


@each_format
@pytest.mark.parametrize("value", [0, 0.37, -0.37, 60000, -60000])
def test_constant_and_lone_values_survive(stored, value):
    constant = np.full(256, value, np.float32)
    np.testing.assert_allclose(round_trip(constant, stored), constant, rtol=0.02)
    lone = np.where(np.arange(256) == 77, constant, 0)
    np.testing.assert_allclose(round_trip(lone, stored), lone, atol=0.02 * abs(value))


@each_format
@pytest.mark.parametrize("size", [1e-10, 1e-25, 1e-44])
def test_values_too_small_for_a_scale_stay_small(stored, size):
    values = np.float32(np.random.default_rng(3).normal(size=512) * size)
    assert np.abs(round_trip(values, stored)).max() <= 2**-24


@pytest.mark.parametrize("stored", [Type.F32, Type.F16, Type.BF16], ids=lambda stored: stored.name)
def test_floats_round_to_nearest_even(stored):
    generator = np.random.default_rng(4)
    spread = generator.normal(size=4096) * 10 ** generator.uniform(-9, 4, 4096)
    ties = np.concatenate([1 + np.arange(64) * 2.0**-11, np.arange(64) * 2.0**-25])
    values = np.float32(np.concatenate([spread, ties, [-0.0]]))
    assert (
        blocks.quantize(values, stored.value).tobytes() == gguf.quantize(values, stored).tobytes()
    )


@pytest.mark.parametrize(
    ("values", "type_id", "message"),
    [
        (np.zeros(288), Type.Q4_K.value, "288 values are not whole Q4_K blocks of 256"),
        (np.zeros(256), Type.Q2_K.value, "unknown GGUF type id 10"),
        (np.full(32, np.nan), Type.Q8_0.value, "got nan"),
        (np.full(256, 1e30), Type.Q6_K.value, "within the range of F16"),
    ],
)
def test_bad_input_is_refused(values, type_id, message):
    with pytest.raises(Error, match=message):
        blocks.quantize(values, type_id)


@pytest.mark.trained
@pytest.mark.slow
@each_format
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "small"])
def test_the_error_is_on_a_par_with_llama_cpp(stored, kind):
    llama_cpp = pytest.importorskip("llama_cpp")
    library = next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base.*"))
    encode = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    encode.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]

    values = weights(kind)
    ours = blocks.quantize(values, stored.value)
    theirs = np.empty_like(ours)
    encode(stored.value, values.ctypes.data, theirs.ctypes.data, 0, 1, values.size, None)
    errors = [kit.relative_error(gguf.dequantize(data, stored), values) for data in (ours, theirs)]
    assert errors[0] <= 1.01 * errors[1]
