"""Sound is written in the format that the name says."""

import os
import resource
import wave

import av
import kit
import numpy as np
import pytest
from recordings import tone

from omni_cpp.errors import MediaError
from omni_cpp.media import Audio, check_audio_name, write_audio, write_wav

CLEAN = tone(3)
# What FFmpeg finds in the bytes: a container and a codec.
FOUND = {
    "a.wav": ("wav", "pcm_s16le"),
    "no-extension": ("wav", "pcm_s16le"),
    "a.mp3": ("mp3", "mp3"),
    "A.MP3": ("mp3", "mp3"),
    "a.flac": ("flac", "flac"),
    "a.ogg": ("ogg", "opus"),
    "a.oga": ("ogg", "opus"),
    "a.opus": ("ogg", "opus"),
    "a.m4a": ("m4a", "aac"),
    "a.mp4": ("mp4", "aac"),
    "a.aac": ("aac", "aac"),
    "a.webm": ("webm", "opus"),
    "a.mka": ("matroska", "flac"),
    "a.aiff": ("aiff", "pcm_s16be"),
}


@pytest.mark.parametrize("rate", [24000, 37000])
@pytest.mark.parametrize("name", FOUND)
def test_the_name_says_the_format(tmp_path, name, rate):
    path = tmp_path / name
    write_audio(path, tone(3, rate), rate)
    with av.open(str(path.rename(tmp_path / "unnamed"))) as file:
        assert FOUND[name][0] in file.format.name.split(",")
        assert file.streams.audio[0].codec_context.codec.canonical_name == FOUND[name][1]
    heard = Audio(tmp_path / "unnamed").samples
    assert 0 <= len(heard) - len(CLEAN) < 1600
    if name != "a.aac":  # which has no place to state the encoder's delay
        assert kit.relative_error(heard[100 : len(CLEAN) - 100], CLEAN[100:-100]) < 0.1


@pytest.mark.parametrize("name", FOUND)
def test_no_samples_make_a_private_file_that_plays(tmp_path, name):
    write_audio(tmp_path / name, [])
    assert Audio(tmp_path / name).duration < 0.2
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_raw_samples(tmp_path):
    write_audio(tmp_path / "a.pcm", [0, 0.5, -1])
    assert np.fromfile(tmp_path / "a.pcm", "<i2").tolist() == [0, 16384, -32768]


def test_an_unknown_extension_is_refused_by_name(tmp_path):
    for refuse in [check_audio_name, lambda path: write_audio(path, CLEAN)]:
        with pytest.raises(MediaError, match=r"a\.txt: cannot write sound as \.txt; .*\.mp3"):
            refuse(tmp_path / "a.txt")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("name", "start"), [("a.fifo", b"RIFF"), ("a.flac", b"fLaC")])
def test_a_pipe_is_written_to(tmp_path, name, start):
    os.mkfifo(tmp_path / name)
    with open(os.open(tmp_path / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_audio(tmp_path / name, CLEAN[:1000], 16000)
        data = reader.read()
    assert (data[:4], len(Audio(data).samples)) == (start, 1000)


def test_standard_output_that_is_a_file(capfdbinary):
    write_audio("/dev/stdout", CLEAN, 16000)
    assert Audio(capfdbinary.readouterr().out).duration == 3


def test_write_wav_rounds_and_clamps(tmp_path):
    path = tmp_path / "回答.wav"
    write_wav(path, [0, 0.5, -1, 1, 7, -7, 2.6 / 32768])
    with wave.open(str(path)) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 7)
        levels = np.frombuffer(file.readframes(7), np.int16)
    assert levels.tolist() == [0, 16384, -32768, 32767, 32767, -32768, 3]
    write_wav(path, [], 16000)
    assert (Audio(path).duration, os.listdir(tmp_path)) == (0, [path.name])


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "reply.wav"
    path.write_bytes(b"old")
    with pytest.raises(MediaError, match="NaN"):
        write_wav(path, [np.nan])
    with pytest.raises(MediaError, match="No such file"):
        write_wav(tmp_path / "missing/reply.wav", CLEAN)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        with pytest.raises(MediaError, match=r"reply\.wav.*too large"):
            write_wav(path, CLEAN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["reply.wav"])
