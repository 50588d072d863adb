"""Sound files and arrays as people have them."""

import contextlib
import io
import pickle
import random
import wave

import av
import kit
import numpy as np
import pytest
from recordings import add_sound, record, sound_file, tone

from omni_cpp import Speech
from omni_cpp.errors import MediaError
from omni_cpp.media import Audio, Video, limits
from omni_cpp.media.pcm import NO_SAMPLES
from omni_cpp.media.speech import as_speech

CLEAN = tone(3)
FORMATS = {
    "wav": ("wav", "pcm_s16le", 44100),
    "mp3": ("mp3", "libmp3lame", 44100),
    "m4a": ("ipod", "aac", 44100),
    "flac": ("flac", "flac", 96000),
    "opus": ("ogg", "libopus", 48000),
    "webm": ("webm", "libopus", 48000),
}


def stereo_file(name, **options):
    form, codec, rate = FORMATS[name]
    return sound_file(form, codec, tone(3, rate)[:, None] * [1.5, 0.5], rate, **options)


def assert_clean(audio, within, padding=0):
    assert (audio.samples.dtype, audio.samples.ndim) == (np.float32, 1)
    assert 0 <= len(audio.samples) - len(CLEAN) <= padding
    assert kit.relative_error(audio.samples[100 : len(CLEAN) - 100], CLEAN[100:-100]) < within


def test_sixteen_bit_wav_is_exact():
    audio = Audio(kit.MEDIA / "question.wav")
    np.testing.assert_array_equal(audio.samples, kit.samples("question.wav"))
    assert audio.duration == 41445 / 16000


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 44101, 48000, 384_000])
def test_rates(rate):
    assert_clean(Audio(sound_file("wav", "pcm_s16le", tone(3, rate), rate)), 1e-3)
    assert_clean(Audio(tone(3, rate), rate), 1e-3)


def test_resampling_removes_what_would_alias():
    whistle = np.sin(2 * np.pi * 12_000 * np.arange(48_000) / 48_000)
    assert np.abs(Audio(whistle, 48_000).samples[100:-100]).max() < 1e-3


@pytest.mark.parametrize("depth", ["u8", "s24le", "s32le", "s64le", "f32le", "f64le", "mulaw"])
def test_depths(depth):
    within = 0.02 if depth in ("u8", "mulaw") else 1e-4
    assert_clean(Audio(sound_file("wav", f"pcm_{depth}", CLEAN)), within)


@pytest.mark.parametrize("channels", [2, 3, 4, 16])
def test_channels_are_averaged(channels):
    samples = CLEAN[:, None] * np.linspace(0, 2, channels)
    assert_clean(Audio(sound_file("wav", "pcm_s16le", samples)), 1e-4)
    assert_clean(Audio(samples), 1e-6)
    assert_clean(Audio(samples.T), 1e-6)


def test_eight_planar_channels():
    samples = CLEAN[:, None] * np.linspace(0.5, 1, 8)  # the mix is no louder than the loudest
    assert_clean(Audio(sound_file("wv", "wavpack", samples)), 1e-4)


@pytest.mark.parametrize("name", ["wav", "m4a", "array"])
def test_stereo_in_opposite_phase(name):
    samples = np.stack([CLEAN, -CLEAN], axis=1)
    x = samples if name == "array" else sound_file(*FORMATS[name][:2], samples)
    assert_clean(Audio(x), 0.1, padding=1024)


def test_phase_that_flips_half_way():
    right = np.concatenate([CLEAN[:16000], -CLEAN[16000:]])
    heard = Audio(np.stack([CLEAN, right])).samples
    np.testing.assert_allclose(heard[:16000], CLEAN[:16000], atol=1e-6)
    np.testing.assert_allclose(heard[16256:], CLEAN[16256:], atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "used", "level"),
    [(6, 2, 0.707), (8, 2, 0.707), (3, 2, 0.5), (2, 1, 0.5), (6, 3, 0.5), (16, 9, 0.5)],
)
def test_speech_in_one_channel_of_many(channels, used, level):
    samples = CLEAN[:, None] * (np.arange(channels) == used) / level
    assert_clean(Audio(sound_file("wav", "pcm_s16le", samples)), 1e-3)
    assert_clean(Audio(samples), 1e-5)


@pytest.mark.parametrize("codec", ["aac", "ac3"])
def test_a_films_speech_stands_out_from_its_surrounds(codec):
    samples = np.zeros((3 * 48000, 6))
    samples[:, 2] = np.sin(2 * np.pi * 500 * np.arange(len(samples)) / 48000) / 4
    samples[:, 4] = np.sin(2 * np.pi * 900 * np.arange(len(samples)) / 48000) / 4
    heard = Audio(sound_file("matroska", codec, samples, 48000)).samples[16000:32000]
    assert np.abs(np.fft.rfft(heard))[[500, 900]] / 2000 == pytest.approx([0.707, 0.354], abs=0.03)


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    assert_clean(Audio(stereo_file(name)), 0.1, padding=400)


@pytest.mark.parametrize("name", ["webm", "wav", "flac"])
def test_recordings_that_state_no_duration(name):
    assert_clean(Audio(stereo_file(name, pipe=True)), 0.1, padding=400)


@pytest.mark.parametrize("size", [0, 529_200 + 44, 529_200 + 4096, 2**30, 0x7FFF_F000, 2**32 - 1])
def test_a_wav_whose_header_misstates_its_size(size):
    data = bytearray(stereo_file("wav"))
    at = data.index(b"data") + 4
    data[at : at + 4] = size.to_bytes(4, "little")
    assert_clean(Audio(data), 1e-3)


def test_an_mp3_whose_bit_rate_misleads_and_whose_rate_changes():
    def part(seconds, rate):
        return sound_file(
            "mp3", "libmp3lame", tone(seconds, rate), rate, options={"write_xing": "0"}
        )

    assert Audio(part(1, 44100) + part(3, 32000)).duration == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("count", [0, 1])
def test_next_to_nothing(rate, count):
    samples = np.full(count, 0.5)
    for audio in [Audio(samples, rate), Audio(sound_file("wav", "pcm_s16le", samples, rate))]:
        assert len(audio.samples) == count * -(-16000 // rate)
        assert len(list(audio.seconds())) == count


def test_integer_arrays():
    for values in [
        np.int16([-32768, 0, 16384]),
        np.int32([-(2**31), 0, 2**30]),
        np.array([-32768, 0, 16384]),
        np.uint8([0, 128, 192]),
        np.array([-32768, 0, 16384], ">i2"),
    ]:
        assert Audio(values).samples.tolist() == [-1, 0, 0.5]


def test_floats_in_the_range_of_sixteen_bits():
    quiet_at_first = np.concatenate([CLEAN / 10_000, CLEAN]) * 32768
    data = sound_file("wav", "pcm_f32le", quiet_at_first)
    for audio in [Audio(quiet_at_first), Audio(data), *Video(data).parts()]:
        np.testing.assert_array_equal(audio.samples * 32768, quiet_at_first)
    np.testing.assert_array_equal(Audio(CLEAN * 4).samples, CLEAN * 4)  # merely too loud


def test_the_models_speech_keeps_its_rate():
    speech = as_speech(tone(3, 24000))
    pieces = [NO_SAMPLES, speech[:1000], speech[1000:]]
    for same in [
        speech,
        speech * 1,
        speech.astype(float),
        np.concatenate(pieces),
        np.hstack(pieces),
    ]:
        assert_clean(Audio(same), 1e-3)
    assert_clean(Audio(pickle.loads(pickle.dumps(speech))), 1e-3)
    assert Audio(speech, rate=48000).duration == 1.5
    for resampled in [speech[::3], speech[np.arange(0, 72000, 3)]]:
        assert type(resampled) is np.ndarray
    assert type(np.abs(speech).max()) is type(speech.sum()) is type(speech[0]) is np.float32


def test_a_reply_is_heard_at_its_own_speed(tiny):
    events = []
    reply = tiny.chat("Hi", speak=True, max_tokens=2, seed=0, on_event=events.append)
    pieces = [event.samples for event in events if isinstance(event, Speech)]
    for speech in [reply.audio, np.concatenate(pieces), pieces[0], tiny.vocode([1, 2, 3])]:
        assert Audio(speech).duration == pytest.approx(len(speech) / 24000, abs=1e-4) != 0


@pytest.mark.parametrize("first", [0, 30_000])
def test_a_gap_is_silence_and_a_late_start_is_not(first):
    spans = [(first, tone(1)), (first + 3, tone(1))]
    heard = Audio(record("matroska", sound=("pcm_f32le", 16000, spans))).samples
    np.testing.assert_array_equal(heard, np.concatenate([tone(1), np.zeros(32000), tone(1)]))


def test_a_long_pause_in_a_call_recording():
    spans = [(0, tone(1, 48000)), (31, tone(1, 48000))]
    audio = Audio(record("ogg", sound=("flac", 48000, spans)))
    assert audio.duration == pytest.approx(32, abs=0.1)


@pytest.mark.parametrize(
    ("form", "codec"), [("mpegts", "aac"), ("ogg", "libopus"), ("webm", "libopus"), ("adts", "aac")]
)
def test_joined_recordings(form, codec):
    data = sound_file(form, codec, tone(3, 48000), 48000, pipe=True)
    assert Audio(data * 3).duration == pytest.approx(3 * Audio(data).duration, abs=0.05)


@pytest.mark.parametrize(("form", "codec", "count"), [("flv", "aac", 2), ("webm", "libopus", 3)])
def test_joined_recordings_that_av_reads_in_part_are_refused(form, codec, count):
    data = sound_file(form, codec, tone(3, 48000), 48000)
    assert Audio(data).duration == pytest.approx(3, abs=0.1)
    with pytest.raises(MediaError, match="several files joined"):
        Audio(data * count)
    assert Audio(data * count, end=1).duration == 1


def spoiled(data, packets):
    with av.open(io.BytesIO(data)) as container:
        places = [(packet.pos, packet.size) for packet in container.demux() if packet.size]
    data = bytearray(data)
    for at, size in places[packets]:
        data[at : at + size] = bytes(size)
    return data


def test_a_damaged_stretch_is_silence_but_a_damaged_end_is_an_error(caplog):
    data = sound_file("ipod", "aac", CLEAN)
    heard = Audio(spoiled(data, slice(10, 14))).samples
    assert kit.relative_error(heard[20000:47000], CLEAN[20000:47000]) < 0.1
    assert "skipping damaged audio from 0.6 s" in caplog.text
    with pytest.raises(MediaError, match=r"cut off or damaged at 0\.6 s"):
        Audio(spoiled(data, slice(10, None)))


def with_tracks(form, *tracks):
    """Each is (language, channels, whether it is the default). Track n lasts n + 1 s."""
    file = io.BytesIO()
    with av.open(file, "w", form) as container:
        packets = []
        for number, (language, channels, is_default) in enumerate(tracks):
            samples = np.tile(tone(number + 1)[:, None], channels)
            packets.append(add_sound(container, "pcm_s16le", 16000, [(0, samples)]))
            container.streams[-1].metadata["language"] = language
            container.streams[-1].disposition = int(is_default)
        container.mux([packet for each in packets for packet in each])
    return file.getvalue()


@pytest.mark.parametrize("form", ["matroska", "mov"])
def test_the_track_that_a_player_takes_or_the_one_asked_for(form):
    data = with_tracks(form, ("eng", 2, False), ("jpn", 1, True), ("spa", 1, False))
    for track, seconds in [(None, 2), (0, 1), ("2", 3), ("eng", 1), ("SPA", 3)]:
        assert Audio(data, track=track).duration == seconds
        assert len(list(Video(data, track=track).seconds())) == seconds
    for track in [3, -1, "kor"]:
        with pytest.raises(MediaError, match=r"no sound track .*; choose from 0 \('eng'\), 1"):
            Audio(data, track=track)
    assert Audio(with_tracks(form, ("eng", 1, True), ("eng", 1, True))).duration == 1
    assert Audio(with_tracks(form, ("eng", 1, True), ("eng", 2, True))).duration == 2


@pytest.mark.parametrize("name", [*FORMATS, "array"])
def test_a_part(name):
    form, codec, rate = FORMATS.get(name, FORMATS["wav"])
    x = tone(8, rate) if name == "array" else sound_file(form, codec, tone(8, rate), rate)
    part = Audio(x, rate, start=4.25, end=6).samples
    assert len(part) == 28000
    lag = np.argmax(np.correlate(tone(8)[67_900:96_100], part)) - 100
    assert abs(lag) <= (16 if name == "webm" else 0)  # whose timestamps are milliseconds
    assert Audio(x, rate, start=7, end=99).duration == pytest.approx(1, abs=0.03)
    with pytest.raises(MediaError, match="ends before start=9"):
        Audio(x, rate, start=9)


def test_the_whole_part_of_a_cut_file_is_read_as_its_error_says():
    data = sound_file("flac", "flac", tone(10))
    data = data[: len(data) // 2]
    with pytest.raises(MediaError, match=r"cut off at \d.*end=\d") as refusal:
        Audio(data)
    end = int(str(refusal.value)[-1])
    assert kit.relative_error(Audio(data, end=end).samples, tone(end)) < 1e-4


def test_a_long_file_is_decoded_only_when_needed_and_may_be_gone_by_then(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_cpp.media.audio.DECODED_AT_ONCE_SECONDS", 1)
    (tmp_path / "long.wav").write_bytes(stereo_file("wav"))
    audio = Audio(tmp_path / "long.wav")
    (tmp_path / "long.wav").unlink()
    assert (audio.duration, len(list(audio.seconds())), audio._is_decoded) == (3, 3, False)
    assert_clean(pickle.loads(pickle.dumps(audio)), 1e-3)
    assert_clean(audio, 1e-3)


def test_seconds():
    seconds = [audio.samples for (audio,) in Audio(CLEAN[:32001]).seconds()]
    np.testing.assert_array_equal(seconds, np.pad(CLEAN[:32001], (0, 15999)).reshape(3, 16000))
    assert not np.shares_memory(Audio(CLEAN).samples, CLEAN)


@pytest.mark.parametrize("name", ["声音 é.flac", "A.FLAC", "wrong.mp3", "a%03d.jpg", "concat:b"])
def test_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(sound_file("flac", "flac", CLEAN))
    assert_clean(Audio(name), 1e-4)


@pytest.mark.slow
def test_an_hour(tmp_path):
    with wave.open(str(tmp_path / "hour.wav"), "wb") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        for _ in range(1200):
            file.writeframes(np.int16(tone(3, 22050) * 32768))
    audio = Audio(tmp_path / "hour.wav")
    assert audio.duration == 3600
    assert_clean(Audio(audio.samples[-len(CLEAN) :]), 1e-3)


@pytest.mark.parametrize(
    ("x", "rate", "cause"),
    [
        (np.float32([0, np.nan]), None, "NaN"),
        (np.float64([1e300]), None, "infinite"),
        (np.float32([2e9]), None, "range from -1 to 1"),
        (np.array([40_000]), None, "16 bits"),
        (np.zeros(4, complex), None, "complex"),
        (np.zeros((2, 2, 2)), None, "shape"),
        (np.zeros((100, 100)), None, "channels"),
        (CLEAN, 16, "16 Hz"),
        (CLEAN, "16k", "rate"),
        (np.broadcast_to(np.float32(0), 7 * 3600 * 16000), None, "6 hours"),
    ],
)
def test_unusable_arrays(x, rate, cause):
    with pytest.raises(MediaError, match=cause):
        Audio(x, rate)


def assert_refused(path, data, cause):
    path.write_bytes(data)
    for read in [Audio, lambda x: list(Video(x).seconds())]:
        with pytest.raises(MediaError, match=rf"\A[^\n]*{path.name}: [^\n]*{cause}[^\n]*\Z"):
            read(path)


@pytest.mark.parametrize("name", ["wav", "mp3", "m4a", "flac", "webm"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.85])
def test_cut_off_files(tmp_path, name, share):
    data = stereo_file(name)
    assert_refused(tmp_path / f"cut.{name}", data[: int(len(data) * share)], "cut off")


def test_other_bad_files(tmp_path):
    path = tmp_path / "bad.wav"
    assert_refused(path, b"", "empty")
    assert_refused(path, b"<!DOCTYPE html><html></html>", "not sound or video")
    assert_refused(path, sound_file("wav", "pcm_f32le", CLEAN * np.nan), "NaN")
    with pytest.raises(MediaError, match="no sound track"):
        Audio(record("mp4", pictures=("libx264", 10, range(3))))


@pytest.mark.parametrize("pipe", [False, True])
def test_the_duration_limit_holds_whether_or_not_a_header_tells(tmp_path, monkeypatch, pipe):
    monkeypatch.setattr(limits, "MAX_HOURS", 2 / 3600)
    assert_refused(tmp_path / "long.webm", stereo_file("webm", pipe=pipe), "longer than the limit")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(stereo_file("mp3"))
    playlist = text.format(tmp_path / "other.mp3").encode()
    assert_refused(tmp_path / name, playlist, "playlist")
    with pytest.raises(MediaError, match="playlist"):
        Audio(playlist)
    with av.open(name) as unguarded:  # left to itself, av does follow this playlist
        assert next(unguarded.decode(audio=0)).samples > 0


@pytest.mark.parametrize("name", FORMATS)
def test_damage_gives_finite_sound_or_a_media_error(name):
    rng = random.Random(0)
    form, codec, _ = FORMATS[name]
    clean = sound_file(form, codec, CLEAN[:8000])
    for _ in range(30):
        data = bytearray(clean)
        for _ in range(3):
            data[rng.randrange(-400, 400)] = rng.randrange(256)
        with contextlib.suppress(MediaError):
            assert np.isfinite(Audio(data).samples).all()
