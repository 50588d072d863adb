"""Converting loses nothing: the output folder always holds one whole model."""

import errno
import os
import shutil
import subprocess
import sys

import pytest
from mock_hub import files_of
from probing import rewrite

from omni_cpp import Error
from omni_cpp.cli import main
from omni_cpp.convert import convert, recipe, writer
from omni_cpp.models import ALL_PARTS, locate, staging
from omni_cpp.models.layout import CLIP, PROMPT_CACHE
from omni_cpp.models.origins import origin_of

DECODER = "MiniCPM-o-4_5-F16.gguf"
QUIET = {"quant": "F16", "progress": False}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The checkpoint of a different model than the one in `out`."""
    folder = tmp_path_factory.mktemp("other")
    recipe.make_checkpoint(recipe.TINY_PROFILE, folder, seed=1)
    return folder


@pytest.fixture(scope="module")
def old(tiny_folder):
    return files_of(tiny_folder)


@pytest.fixture(scope="module")
def new(other, tmp_path_factory):
    return files_of(convert(other, tmp_path_factory.mktemp("new"), **QUIET).parent)


@pytest.fixture
def out(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "out")


def test_a_different_model_is_replaced_only_when_asked(checkpoint_of, other, out, old, new, capsys):
    for quant in ("F16", "Q8_0"):
        assert main(["convert", str(other), str(out), "--quant", quant]) == 1
        assert "holds a different model" in capsys.readouterr().err
    assert files_of(out) == old

    convert(checkpoint_of("tiny"), out, quant="Q8_0", progress=False)  # the same model may join
    (out / "notes.txt").write_bytes(b"mine")
    (out / DECODER).chmod(0o600)
    assert main(["convert", str(other), str(out), "--quant", "F16", "--force"]) == 0
    assert files_of(out) == new | {"notes.txt": b"mine"}  # the old Q8_0 would not fit the new parts
    assert (out / DECODER).stat().st_mode & 0o777 == 0o600


def test_the_fingerprint_is_the_one_in_folders_that_users_have(tiny_folder):
    """Otherwise another quantization could not join them."""
    assert origin_of(tiny_folder / DECODER) == ("57d769f2a647685f", None)


def test_files_that_do_not_say_where_they_are_from_are_kept(checkpoint_of, out, tmp_path):
    checkpoint = shutil.copytree(checkpoint_of("tiny"), tmp_path / "checkpoint")
    (out / PROMPT_CACHE).write_bytes(b"a voice of my own")
    convert(checkpoint, out, **QUIET)
    assert (out / PROMPT_CACHE).read_bytes() == b"a voice of my own"

    (checkpoint / CLIP).write_bytes(b"theirs")
    (out / CLIP).write_bytes(b"mine")
    with pytest.raises(Error, match=CLIP):
        convert(checkpoint, out, **QUIET)
    (out / CLIP).unlink()
    rewrite(
        out / DECODER, out / DECODER, lambda keys: {k: keys[k] for k in keys if "omni." not in k}
    )
    with pytest.raises(Error, match=DECODER):  # as the published decoder would be
        convert(checkpoint, out, **QUIET)


@pytest.mark.parametrize("force", [False, True])
def test_two_runs_at_once_leave_one_whole_model(checkpoint_of, other, old, new, tmp_path, force):
    # Each waits until the other is about to write too.
    program = """if True:
        import sys
        from omni_cpp.convert import convert, pipeline
        write = pipeline.write_files
        def write_together(*arguments, **options):
            print(flush=True)
            sys.stdin.readline()
            write(*arguments, **options)
        pipeline.write_files = write_together
        convert(*sys.argv[1:3], quant="F16", force=sys.argv[3] == "True", progress=False)
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    runs = [
        subprocess.Popen([sys.executable, "-c", program, source, tmp_path, str(force)], **pipes)
        for source in (checkpoint_of("tiny"), other)
    ]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        os.write(run.stdin.fileno(), b"\n")
    errors = [run.communicate()[1].decode() for run in runs]
    winners = [files for files, run in zip((old, new), runs, strict=True) if run.returncode == 0]
    assert len(winners) == (2 if force else 1), errors
    assert force or "holds a different model" in "".join(errors)
    assert files_of(tmp_path) in winners


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), Error)],
)
def test_a_failed_run_leaves_the_old_model(other, out, old, monkeypatch, fault, raised):
    def encode(label, *arguments, encode=writer._encode):
        if label.startswith("output.weight"):
            raise fault
        return encode(label, *arguments)

    monkeypatch.setattr(writer, "_encode", encode)
    with pytest.raises(raised):
        convert(other, out, force=True, **QUIET)
    assert files_of(out) == old
    assert [path.name for path in out.glob(".*")] == [staging.LOCK]


@pytest.mark.parametrize("renames", [0, 6])
def test_a_killed_run_leaves_a_whole_model(checkpoint_of, other, out, old, new, renames):
    """The first rename commits the run. The eleven after it put the files in their places."""
    program = """if True:
        import itertools, os, pathlib, sys
        from omni_cpp.convert import convert
        calls = itertools.count()
        def replace(*paths):
            os._exit(9) if next(calls) == int(sys.argv[3]) else os.replace(*paths)
        pathlib.Path.replace = replace
        convert(*sys.argv[1:3], quant="F16", force=True, progress=False)
    """
    assert subprocess.run([sys.executable, "-c", program, other, out, str(renames)]).returncode == 9
    locate(out, None, ALL_PARTS)
    whole = {name: data for name, data in files_of(out).items() if not name.endswith(".partial")}
    assert whole == (new if renames else old)
    convert(other if renames else checkpoint_of("tiny"), out, quant="Q8_0", progress=False)
    assert not list(out.rglob("*.partial"))


def test_a_journal_cannot_reach_outside_its_folder(out, tmp_path):
    (tmp_path / "diary").touch()
    (out / staging.COMMITTED).write_text('{"write": [], "remove": ["../diary"]}')
    with pytest.raises(Error, match="damaged"):
        locate(out, None, ALL_PARTS)
    assert (tmp_path / "diary").exists()
