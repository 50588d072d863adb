"""What omni-cpp makes for itself: made once, and removed when outdated unless it is unique."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import omni_cpp as omni
from omni_cpp import bench
from omni_cpp.cli import main
from omni_cpp.convert import convert, recipe, writer
from omni_cpp.models import ALL_PARTS, cache, inventory, locate
from omni_cpp.models.layout import CLIP


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_CPP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def checkpoint(checkpoint_of, tmp_path):
    return shutil.copytree(checkpoint_of("tiny"), tmp_path / "checkpoint")


def converted(source):
    return locate(source, "F16", ALL_PARTS).folder


def test_only_a_change_that_matters_converts_again_and_the_old_copy_goes(checkpoint):
    first = converted(checkpoint)
    (checkpoint / "trainer_log.jsonl").write_text("{}")
    assert converted(checkpoint) == first
    (checkpoint / CLIP).write_bytes(b"a voice")
    second = converted(checkpoint)
    assert (second / CLIP).exists() and cache.entries() == [second]


def test_a_new_converter_removes_only_what_it_can_make_again(checkpoint, tmp_path, monkeypatch):
    others = [shutil.copytree(checkpoint, tmp_path / name) for name in ("idle", "gone")]
    old, idle, orphan = map(converted, [checkpoint, *others])
    shutil.rmtree(others[1])
    monkeypatch.setattr(cache, "CONVERTER_VERSION", cache.CONVERTER_VERSION + 1)
    new = converted(checkpoint)
    assert new != old and not idle.exists()
    notes = {each.name: each.note for each in inventory.stored()}
    assert notes == {new.name: None, orphan.name: "its source has changed or gone"}

    monkeypatch.setattr(cache, "CONVERTER_VERSION", cache.CONVERTER_VERSION - 1)
    converted(checkpoint)
    assert new.exists()  # the newer installation still wants it


def test_the_conversion_of_overwritten_weights_is_kept(checkpoint):
    earlier = converted(checkpoint)
    recipe.make_checkpoint(recipe.TINY_PROFILE, checkpoint, seed=1)
    assert converted(checkpoint) != earlier and earlier.exists()


def test_an_entry_without_a_record_goes_only_when_its_weights_are_converted_again(checkpoint):
    same, other = (cache.cache_folder() / f"converted-{digit * 16}" for digit in "01")
    convert(checkpoint, same, quant="F16", progress=False)
    convert(checkpoint, other, quant="Q8_0", progress=False)
    assert {converted(checkpoint), other} == set(cache.entries())


def test_what_is_being_written_is_left_alone_and_a_killed_runs_is_not(checkpoint, monkeypatch):
    killed = cache.cache_folder() / f"merged-{'0' * 16}.partial"
    stranger = cache.cache_folder() / "holiday.partial"
    for folder in (killed, stranger):
        folder.mkdir(parents=True)
    write = writer._write_file

    def write_while_another_tidies(path, *arguments):
        write(path, *arguments)
        cache.remove_outdated()
        assert main(["models", "rm", cache.entries()[0].name]) == 1

    monkeypatch.setattr(writer, "_write_file", write_while_another_tidies)
    assert [converted(checkpoint)] == cache.entries()
    assert stranger.exists()


def test_rm_takes_a_source_and_never_touches_it(checkpoint, capsys):
    entry = converted(checkpoint)
    size = sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
    assert main(["models", "rm", str(checkpoint), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"removed": [entry.name], "bytes": size}
    assert not cache.entries()
    assert main(["models", "rm", str(checkpoint)]) == 1
    assert (checkpoint / "config.json").exists()


def test_a_cache_that_cannot_be_written_is_named(checkpoint):
    cache.cache_folder().touch()
    with pytest.raises(omni.Error, match="set OMNI_CPP_CACHE"):
        converted(checkpoint)


def test_two_processes_share_one_build():
    program = "import omni_cpp, sys; omni_cpp.Model.load(sys.argv[1], quant='F16', device='cpu')"
    runs = [subprocess.Popen([sys.executable, "-c", program, "synthetic:tiny"]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert [entry.name for entry in cache.entries()] == ["synthetic-tiny"]


@pytest.mark.parametrize("stop", [None, signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["build", "timing"])
def test_bench_leaves_no_weights_behind(monkeypatch, stop, during):
    def run(*_):
        assert cache.entries()
        if stop:
            os.kill(os.getpid(), stop)
            signal.pause()
        return {}, []

    monkeypatch.setattr(bench, "run", run)
    if during == "build":
        monkeypatch.setattr(writer, "_check_room", run)
    status = main(["bench", "-m", "synthetic:tiny", "--device", "cpu", "--json"])
    assert status == (128 + stop if stop else 0)
    assert not cache.entries()


def test_bench_keeps_weights_that_were_there_before(monkeypatch):
    entry = converted("synthetic:tiny")
    monkeypatch.setattr(bench, "run", lambda *_: ({}, []))
    assert main(["bench", "-m", "synthetic:tiny", "--device", "cpu", "--json"]) == 0
    assert cache.entries() == [entry]
    assert main(["models", "rm", "synthetic:tiny"]) == 0
    assert not cache.entries()
