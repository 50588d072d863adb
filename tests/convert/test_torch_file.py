"""The `.pt` reader: what it reads, and what it refuses to run."""

import os
import pickle
import zipfile

import numpy as np
import pytest

from omni_cpp.convert import recipe
from omni_cpp.convert.torch_file import read_state_dict
from omni_cpp.errors import ModelError

SPEC = {"shape": [3, 5], "mean": 0, "std": 1}


@pytest.fixture
def path(tmp_path):
    recipe.write_torch_state_dict(tmp_path / "flow.pt", {"w": SPEC}, seed=0)
    return tmp_path / "flow.pt"


def rewrite(path, entry, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    entries[f"archive/{entry}"] = change(entries.get(f"archive/{entry}"))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def test_a_big_endian_file_gives_the_same_values(path):
    rewrite(path, "data/0", lambda data: np.frombuffer(data, "<f4").astype(">f4").tobytes())
    rewrite(path, "byteorder", lambda _: b"big")
    want = recipe.widen(recipe.bfloat16_bits("w", SPEC))
    np.testing.assert_array_equal(read_state_dict(path)["w"], want)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_foreign_global_is_refused_and_not_run(path, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    rewrite(path, "data.pkl", lambda _: pickle.dumps({"w": MakesFolder()}, protocol))
    with pytest.raises(ModelError, match=r"flow.pt: asks to run '\w+.mkdir'"):
        read_state_dict(path)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_cannot_reach_outside_its_storage(path):
    rewrite(path, "data/0", lambda data: data[:-4])
    with pytest.raises(ModelError, match="outside its storage"):
        read_state_dict(path)


def test_a_training_snapshot_is_refused(path):
    rewrite(path, "data.pkl", lambda _: pickle.dumps({"epoch": 3, "model": {}}, 2))
    with pytest.raises(ModelError, match="not a plain state dict"):
        read_state_dict(path)


def test_a_damaged_program_gives_a_model_error_or_tensors(path):
    original, generator, refused = path.read_bytes(), np.random.default_rng(0), 0

    def damage(program):
        program = bytearray(program)
        program[generator.integers(len(program))] = generator.integers(128)
        return bytes(program)

    for _ in range(300):
        path.write_bytes(original)
        rewrite(path, "data.pkl", damage)
        try:
            assert all(isinstance(value, np.ndarray) for value in read_state_dict(path).values())
        except ModelError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.trained
@pytest.mark.parametrize("protocol", [2, 4])
def test_what_torch_saves_is_read(tmp_path, protocol):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    convolution = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 4, 5))
    state = torch.nn.Sequential(convolution, torch.nn.BatchNorm1d(4)).state_dict()
    assert state._metadata
    shared = torch.randn(6, 8)
    state.update(
        shared=shared,
        again=shared,
        transposed=shared.T,
        strided=shared[1::2, 3:7],
        expanded=shared[2].expand(3, 8),
        empty=shared[:0],
        parameter=torch.nn.Parameter(torch.randn(2)),
        half=shared.half(),
        bfloat=shared.bfloat16()[2:].T,
        double=shared.double(),
    )
    # Past 256 memo entries the pickle changes to its long opcodes.
    state.update({f"many.{index}": torch.randn(2) for index in range(200)})
    torch.save(state, tmp_path / "any name.v2.pt", pickle_protocol=protocol)

    got = read_state_dict((tmp_path / "any name.v2.pt").rename(tmp_path / "hift.pt"))
    assert list(got) == list(state)
    for name, tensor in state.items():
        assert got[name].shape == tensor.shape, name
        np.testing.assert_array_equal(got[name], tensor.detach().double().numpy(), err_msg=name)


@pytest.mark.trained
def test_a_pickled_module_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "flow.pt")
    with pytest.raises(ModelError, match=r"torch\.nn\.modules\.linear\.Linear"):
        read_state_dict(tmp_path / "flow.pt")
