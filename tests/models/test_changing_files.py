"""A model's file that changes while in use gives the right answer or a ModelError."""

import os
import shutil
import threading
from contextlib import suppress

import numpy as np
import pytest
from gguf_edits import DECODER, PROMPT_CACHE, TTS, VISION, only, refusal, result
from probing import golden_voice
from prompt_caches import write_prompt_cache

import omni_cpp as omni

READ_AFTER_LOADING = [DECODER, TTS, PROMPT_CACHE]


@pytest.fixture(scope="module")
def source(tiny_folder, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("source") / "model")
    write_prompt_cache(folder / PROMPT_CACHE, tiny, golden_voice("short"), 1)
    return folder


@pytest.fixture(scope="module")
def wanted(source, load):
    model = load(source, precision="exact")
    return {name: result(model, name) for name in [*READ_AFTER_LOADING, VISION]}


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


def other_bytes(path):
    return (np.fromfile(path, np.uint8) ^ 1).tobytes()


def cut(path):
    os.truncate(path, 64)


def rewrite_keeping_times(path):
    before, data = path.stat(), other_bytes(path)
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_rename(path):
    path.with_name("new").write_bytes(other_bytes(path))
    path.with_name("new").replace(path)


@pytest.mark.parametrize("change", [cut, rewrite_keeping_times])
@pytest.mark.parametrize("name", READ_AFTER_LOADING)
def test_a_change_in_place_is_an_error_until_it_is_undone(
    folder, source, load, wanted, name, change
):
    model = load(folder, **only(name))
    change(folder / name)
    assert refusal(result, model, name).startswith(f"{folder / name}: it was cut or changed")
    shutil.copyfile(source / name, folder / name)
    assert np.array_equal(result(model, name), wanted[name])


@pytest.mark.parametrize("change", [replace_by_rename, os.unlink, os.utime])
def test_changes_that_leave_the_open_files_alone(folder, load, wanted, change):
    model = load(folder, precision="exact")
    for path in list(folder.rglob("*.gguf")):
        change(path)
    for name, want in wanted.items():
        assert np.array_equal(result(model, name), want), name


def test_what_is_in_memory_does_not_need_its_file(folder, load, tiny, wanted):
    model = load(folder, precision="exact")
    for path in folder.rglob("*.gguf"):
        cut(path)
    assert np.array_equal(result(model, VISION), wanted[VISION])
    assert np.array_equal(model.tokenize("Hello, 世界"), tiny.tokenize("Hello, 世界"))


def test_a_reply_that_is_under_way(folder, load):
    with load(folder, **only(DECODER)).session(seed=0) as session:
        session.prefill("Hello")
        events = session.generate(max_tokens=500, sampling=omni.Sampling(min_tokens=500))
        next(events)
        cut(folder / DECODER)
        assert "while in use" in refusal(list, events)


@pytest.mark.parametrize("cuts", [True, False], ids=["cut", "rewritten"])
def test_a_change_during_loading(folder, load, wanted, cuts):
    """Another thread spoils the second half of the file and mends it, over and over."""
    data, done = (folder / VISION).read_bytes(), threading.Event()
    half = len(data) // 2

    def spoil():
        with (folder / VISION).open("r+b", buffering=0) as file:
            while not done.wait(0.002):
                file.seek(half)
                file.truncate() if cuts else file.write(bytes(len(data) - half))
                file.seek(half)
                file.write(data[half:])

    thread = threading.Thread(target=spoil)
    thread.start()
    try:
        for _ in range(20):
            with suppress(omni.ModelError):
                assert np.array_equal(result(load(folder, **only(VISION)), VISION), wanted[VISION])
    finally:
        done.set()
        thread.join()
