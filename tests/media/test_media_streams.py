"""Media from open files, buffers and pipes."""

import io
import os
import threading

import kit
import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp.media import limits, source

READERS = {
    "small.png": lambda x: omni.Image(x).pixels,
    "question.wav": lambda x: omni.Audio(x).samples,
    "clip.mp4": lambda x: omni.Video(x).parts()[-2].pixels,
}


def named_pipe(path, data):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    return path


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_stream_gives_what_its_file_gives(tmp_path, monkeypatch, name, on_disk):
    monkeypatch.setattr(source, "SPOOL_BYTES", 100 if on_disk else 1 << 30)
    read, data = READERS[name], (kit.MEDIA / name).read_bytes()
    want = read(kit.MEDIA / name)
    just_written = io.BytesIO()
    just_written.write(data)
    with open(kit.MEDIA / name, "rb") as file, open(named_pipe(tmp_path / "a", data), "rb") as pipe:
        for x in [io.BytesIO(data), just_written, file, pipe, named_pipe(tmp_path / "b", data)]:
            np.testing.assert_array_equal(read(x), want)
        assert not (file.closed or pipe.closed)


def test_a_video_outlives_its_stream():
    with open(kit.MEDIA / "clip.mp4", "rb") as file:
        video = omni.Video(file)
    assert len(list(video.seconds())) == 8


@pytest.mark.parametrize("name", READERS)
def test_a_pipe_is_planned(tmp_path, name):
    pipe = named_pipe(tmp_path / "pipe", (kit.MEDIA / name).read_bytes())
    assert omni.plan(pipe).total_tokens == omni.plan(kit.MEDIA / name).total_tokens


@pytest.mark.parametrize("read", READERS.values())
def test_unusable_streams(monkeypatch, read):
    monkeypatch.setattr(limits, "MAX_STREAM_BYTES", 100)
    closed = io.BytesIO(b"data")
    closed.close()
    for x, cause in [
        (io.StringIO("text"), "text mode"),
        (closed, "closed"),
        (io.BytesIO(), "empty"),
        (io.BytesIO(bytes(101)), "over the limit"),
        (os.devnull, "device"),
    ]:
        with pytest.raises(omni.MediaError, match=cause):
            read(x)
