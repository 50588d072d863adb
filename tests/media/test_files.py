import os
import stat

import numpy as np
import pytest

from omni_cpp.files import atomic
from omni_cpp.media import write_wav


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("private", "mode"), [(False, 0o644), (True, 0o600)])
def test_a_new_file_is_private_only_if_asked(tmp_path, private, mode):
    with atomic(tmp_path / "new", private=private) as file:
        file.write(b"new")
    assert mode_of(tmp_path / "new") == mode


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(tmp_path, private, mode):
    path = tmp_path / "old"
    path.write_bytes(b"old")
    path.chmod(mode)
    with atomic(path, private=private) as file:
        file.write(b"new")
        assert os.fstat(file.fileno()).st_mode & 0o777 & ~mode == 0
    assert (mode_of(path), path.read_bytes()) == (mode, b"new")


def test_a_recording_is_private(tmp_path):
    write_wav(tmp_path / "speech.wav", np.zeros(10))
    assert mode_of(tmp_path / "speech.wav") == 0o600
