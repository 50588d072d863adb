"""The tiny checkpoint converts to the values that the makers' converters give."""

import json
import zlib

import gguf
import kit
import numpy as np
import pytest

from omni_cpp.convert import convert, recipe

DIGESTS = json.loads((kit.LOCAL / "tiny-digests.json").read_text())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    recipe.make_checkpoint(recipe.TINY_PROFILE, folder)
    return folder


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    return convert(checkpoint, tmp_path_factory.mktemp("gguf"), quant="F16", progress=False).parent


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
