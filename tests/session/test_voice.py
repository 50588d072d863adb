"""Cloning, voice files, the default voice, and what a voice does to a session."""

import argparse
import json
import logging
import os
import shutil
import sys
import wave
from pathlib import Path

import gguf
import kit
import numpy as np
import pytest
from mock_hub import files_of
from probing import assert_speech, golden_voice, noise
from prompt_caches import write_prompt_cache

import omni_cpp as omni
from omni_cpp import cloning, default_voice
from omni_cpp._native import media, probe
from omni_cpp.cli import voice as command
from omni_cpp.convert.recipe import TINY_PROFILE
from omni_cpp.models import repositories
from omni_cpp.models.layout import CHECKPOINT, CLIP, PROMPT_CACHE, SPEAKER_ENCODER, SPEECH_TOKENIZER
from omni_cpp.profile import recording

RECORDING = kit.MEDIA / "voice.wav"
STAND_INS = TINY_PROFILE / "files"
TOKENS = list(range(100, 130))


def clone(audio, folder=STAND_INS):
    return cloning.clone(audio, lambda name: folder / name if (folder / name).exists() else None)


def assert_same(got, want):
    for name in ("tokens", "mel", "embedding"):
        assert np.array_equal(getattr(got, name), getattr(want, name)), name
    assert (got.audio is None) == (want.audio is None)
    assert want.audio is None or np.array_equal(got.audio.samples, want.audio.samples)


def refusal(kind, pattern):
    """Expects one line, with a cure after the cause."""
    return pytest.raises(kind, match=rf"\A.*{pattern}.*; .+\Z")


@pytest.fixture(scope="module")
def cloned():
    return clone(omni.Audio(RECORDING))


@pytest.fixture
def assets(tmp_path):
    folder = shutil.copytree(STAND_INS, tmp_path / "checkpoint")
    shutil.copy(RECORDING, folder / CLIP)
    return folder


@pytest.fixture(autouse=True)
def fetched(mock_hub, assets):
    """The names fetched from the Hub, which is a mock that serves `assets`."""
    mock_hub.push(CHECKPOINT, files_of(assets))
    return mock_hub.fetched


@pytest.fixture
def notices(caplog):
    return lambda: [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def test_features_golden(profile):
    samples = kit.samples("voice.wav")
    assert_speech("voice.resampled", media.resample(samples, 16000, 24000), profile)
    assert_speech("voice.s3_mel", media.speech_tokenizer_mel(samples).T, profile)
    assert_speech("voice.fbank", media.speaker_fbank(samples), profile)


def test_voice_golden(model, profile, notices):
    voice = model._default_voice.clone(omni.Audio(RECORDING))
    assert voice.tokens.tolist() == kit.golden("speech", profile)["cases"]["voice"]["tokens"]
    assert_speech("voice.prompt_mel", voice.mel, profile)
    assert_speech("voice.embedding", voice.embedding, profile)
    assert np.array_equal(voice.audio.samples, kit.samples("voice.wav"))
    assert not notices()


@pytest.mark.parametrize("rates", [(44100, 16000), (8000, 24000), (48000, 24000), (16000, 16000)])
def test_resampling_follows_the_formula(rates):
    before, after = rates
    samples = kit.samples("voice.wav")[8000:8501]
    cutoff = 0.99 * min(rates)
    times = np.arange(-(-len(samples) * after // before))[:, None] / after
    tau = cutoff * (np.arange(len(samples)) / before - times)
    kernel = cutoff / before * np.sinc(tau) * np.cos(np.pi * tau / 12) ** 2 * (np.abs(tau) < 6)
    want = samples if before == after else kernel @ samples
    assert media.resample(samples, before, after) == pytest.approx(want, abs=1e-7)


def test_features_refuse_too_few_samples():
    with pytest.raises(omni.Error, match="720 samples"):
        media.prompt_mel(np.ones(720), 2)
    with pytest.raises(omni.Error, match="not 399"):
        media.speaker_fbank(np.ones(399))


def test_a_recording_at_another_rate(cloned, tmp_path):
    samples = kit.samples("voice.wav")
    upsampled = 3 * np.fft.irfft(np.fft.rfft(samples), 3 * len(samples))
    with wave.open(str(tmp_path / "stereo.wav"), "wb") as file:
        file.setparams((2, 2, 48000, 0, "NONE", ""))
        file.writeframes(np.repeat(np.round(upsampled * 32768), 2).astype("<i2").tobytes())
    voice = clone(omni.Audio(tmp_path / "stereo.wav"))
    assert voice.mel.shape == cloned.mel.shape
    # Magnitudes, and a percent: the resampler's slope near 8 kHz moves the faint bins' logarithms.
    assert kit.relative_error(np.exp(voice.mel), np.exp(cloned.mel)) < 0.01


def test_a_clip_as_long_as_openbmbs_is_used_whole(tiny, notices):
    samples = np.resize(kit.samples("voice.wav"), 269_440)  # 16.84 s
    voice = clone(omni.Audio(samples))
    assert np.array_equal(voice.audio.samples, samples)
    assert (len(voice.tokens), notices()) == (421, [])
    sampling = omni.Sampling(force_listen_count=0, flow_steps=1)
    with tiny.session("duplex", voice=voice, sampling=sampling) as call:
        assert (call._native.keys < 0).sum() == 168
        for _ in range(5):  # long enough for the vocoder's caches to be trimmed
            call.prefill("Go on.")
            *_, speech = call.generate(force_tokens=tiny.tokenize("<|speak|>12", True).tolist())
    assert speech.samples.any()


@pytest.mark.parametrize(("silence", "speech", "start"), [(0, 40, 0), (20, 20, 19.75), (30, 5, 18)])
def test_a_long_recording_is_trimmed_to_its_sound(silence, speech, start, notices):
    sound = np.resize(kit.samples("voice.wav")[8000:16000], speech * 16000)
    voice = clone(omni.Audio(np.pad(sound, (silence * 16000, 0))))
    assert (voice.audio.duration, len(voice.tokens)) == (17, 425)
    onset = np.flatnonzero(voice.audio.samples)[0] / 16000
    assert onset == pytest.approx(silence - start, abs=0.05)
    (notice,) = notices()
    assert f"lasts {silence + speech}.0 s" in notice


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros(0), "too short"),
        (np.sin(np.arange(15999)), "0.99 s is too short"),
        (np.zeros(48000), "silent"),
        (np.full(48000, 0.2), "silent"),
    ],
)
def test_unusable_recordings(samples, cause):
    with refusal(omni.MediaError, cause):
        clone(omni.Audio(samples))


@pytest.mark.parametrize("name", [SPEECH_TOKENIZER, SPEAKER_ENCODER])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "page", "swapped"])
def test_damaged_graphs(assets, name, damage, capfd):
    (other,) = {SPEECH_TOKENIZER, SPEAKER_ENCODER} - {name}
    contents = {
        "empty": b"",
        "cut": (assets / name).read_bytes()[:500],
        "page": b"<html>Not found</html>",
        "swapped": (assets / other).read_bytes(),
    }
    (assets / name).unlink()
    if damage in contents:
        (assets / name).write_bytes(contents[damage])
    with refusal(omni.ModelError, name):
        clone(omni.Audio(RECORDING), assets)
    assert not capfd.readouterr().err


def test_without_onnxruntime_nothing_is_fetched(monkeypatch, fetched):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(omni.Error, match=r"pip install 'omni-cpp\[voice\]'"):
        cloning.clone(omni.Audio(RECORDING), repositories.fetch_asset)
    assert not fetched


def test_round_trips(cloned, tmp_path):
    path = tmp_path / "out" / "声 音.gguf"
    path.parent.mkdir()
    for voice in (cloned, golden_voice("cloned"), omni.Voice([], [], np.zeros(192))):
        voice.save(path)
        assert_same(omni.Voice.load(path), voice)
    assert list(path.parent.iterdir()) == [path]


def test_format_version_1_still_loads():
    mel, clip = np.arange(320).reshape(4, 80) / 64 - 5, omni.Audio(np.arange(-80, 80) / 128)
    want = omni.Voice([7, 6560], mel, np.arange(192) / 256, clip)
    assert_same(omni.Voice.load(Path(__file__).parents[1] / "data/voice-version-1.gguf"), want)


@pytest.mark.parametrize("name", ["absent/voice.gguf", "checkpoint", "x" * 300])
def test_saving_where_it_cannot(cloned, tmp_path, name):
    with refusal(omni.Error, name):
        cloned.save(tmp_path / name)
    assert os.listdir(tmp_path) == ["checkpoint"]


def test_damaged_and_foreign_files(cloned, tiny_folder, tmp_path):
    path = tmp_path / "voice.gguf"
    with refusal(omni.ModelError, "voice.gguf"):
        omni.Voice.load(path)
    cloned.save(path)
    whole = path.read_bytes()
    for contents in (b"", whole[:30], whole[:200], whole[:-100], RECORDING.read_bytes()):
        path.write_bytes(contents)
        with refusal(omni.ModelError, "voice.gguf"):
            omni.Voice.load(path)
    with refusal(omni.ModelError, "not a voice"):
        omni.Voice.load(tiny_folder / "token2wav-gguf/flow_extra.gguf")


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        (2, {}, "version is 2"),
        (None, {}, "no format version"),
        (1, {"tokens": [np.nan]}, "whole numbers"),
        (1, {"tokens": [0.5]}, "whole numbers"),
        (1, {"tokens": [1, 2]}, "mel of shape"),
        (1, {"embedding": [np.inf]}, "infinite"),
        (1, {"embedding": None}, "no embedding"),
        (1, {"audio": [np.nan]}, "NaN"),
    ],
)
def test_files_with_wrong_contents(tmp_path, version, change, cause):
    writer = gguf.GGUFWriter(tmp_path / "voice.gguf", "omni-voice")
    if version:
        writer.add_uint32("omni.format_version", version)
    arrays = {"tokens": [1], "mel": np.ones((2, 80)), "embedding": np.ones(192)} | change
    for name, values in arrays.items():
        if values is not None:
            writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with refusal(omni.ModelError, f"voice.gguf.*{cause}"):
        omni.Voice.load(tmp_path / "voice.gguf")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """The tiny model as the makers publish theirs, with no assets."""
    without = shutil.ignore_patterns("assets")
    return shutil.copytree(tiny_folder, tmp_path / "model", ignore=without)


@pytest.fixture
def official(monkeypatch, tiny):
    monkeypatch.setattr(default_voice, "OFFICIAL_VOCABULARY_SIZE", len(tiny._native.tokenizer))


def speak(model, voice=None):
    """The logits after a question, and the sound of one fixed text."""
    with model.session(speak=True, voice=voice, seed=1, context=256) as session:
        session.prefill("Hello.")
        list(session.generate(max_tokens=1))
        logits = session.logits
    return logits, model.vocode(TOKENS, voice, flow_steps=2)


def assert_speaks_as(model, voice):
    for got, want in zip(speak(model), speak(model, voice), strict=True):
        assert np.array_equal(got, want)


def empty_voice(audio=None):
    return omni.Voice([], [], np.zeros(192), audio)


def test_the_default_is_a_clone_of_the_clip(folder, assets, load, cloned, fetched, notices):
    shutil.copytree(assets / "assets", folder / "assets")
    assert_speaks_as(load(folder), cloned)
    assert not fetched and not notices()


def test_the_official_model_takes_its_voice_from_the_cache(official, folder, load, cloned, fetched):
    repositories.fetch_default_voice(folder)
    assert_speaks_as(load(folder), cloned)
    assert fetched == [CLIP, SPEECH_TOKENIZER, SPEAKER_ENCODER]


def test_a_prompt_cache_comes_before_a_clone(official, folder, load, tiny, fetched, notices):
    write_prompt_cache(folder / PROMPT_CACHE, tiny, golden_voice("cloned"), 2)
    repositories.fetch_default_voice(folder)
    speak(load(folder))
    assert fetched == [CLIP] and not notices()


def test_the_default_without_onnxruntime(official, folder, load, monkeypatch, fetched, notices):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    repositories.fetch_default_voice(folder)
    assert_speaks_as(load(folder), empty_voice(omni.Audio(RECORDING)))
    (notice,) = notices()
    assert "empty voice" in notice and "omni-cpp[voice]" in notice
    assert fetched == [CLIP]


@pytest.mark.parametrize("fault", ["never fetched", "damaged"])
def test_the_default_without_its_clip(official, folder, load, fault, fetched, notices):
    if fault == "damaged":
        repositories.fetch_asset(CLIP).write_bytes(b"<html>Not found</html>")
        fetched.clear()
    assert_speaks_as(load(folder), empty_voice())
    without_clip, empty = notices()
    assert str(folder / CLIP) in without_clip and PROMPT_CACHE in empty
    assert not fetched


def test_another_model_fetches_nothing(folder, load, fetched, notices):
    model = load(folder)
    assert_speaks_as(model, empty_voice())
    with refusal(omni.ModelError, SPEECH_TOKENIZER):
        model._default_voice.clone(omni.Audio(RECORDING))
    assert not fetched and len(notices()) == 1


def test_a_voice_conditions_its_own_session(tiny, cloned):
    def start(voice):
        sampling = omni.Sampling(flow_steps=1)
        session = tiny.session("duplex", voice=voice, seed=3, context=256, sampling=sampling)
        session.prefill(omni.Audio(kit.samples("talk.wav")[:16000]))
        return session

    def finish(session):
        forced = tiny.tokenize("<|speak|>hello<|chunk_eos|>", special=True).tolist()
        with session:
            events = list(session.generate(force_tokens=forced))
            speech = [event.samples for event in events if isinstance(event, omni.Speech)]
            return session.logits.tobytes(), np.concatenate(speech).tobytes()

    no_clip = omni.Voice(cloned.tokens, cloned.mel, cloned.embedding)
    voices = [None, cloned, no_clip, empty_voice(cloned.audio)]
    alone = [finish(start(voice)) for voice in voices]
    plain, both, vocoder_only, prompt_only = alone
    assert plain[0] == vocoder_only[0] != both[0] == prompt_only[0]
    assert plain[1] != vocoder_only[1] and prompt_only[1] != both[1]
    assert list(map(finish, [start(voice) for voice in voices])) == alone


def test_a_prepared_voice_is_cached(folder, load, tmp_path):
    model = load(folder, device="cpu")

    def work(voice):
        with recording() as records:
            probe.vocode_windows(model._native, TOKENS[:1], [1], voice._prompt(), 0, 2)
        return len(records)

    voice = omni.Voice(np.arange(50), noise("mel", 100, 80), noise("embedding", 192))
    voice.save(tmp_path / "voice.gguf")
    first = work(voice)
    other = work(omni.Voice(voice.tokens, voice.mel, -voice.embedding))
    again = work(omni.Voice.load(tmp_path / "voice.gguf"))
    assert again < first == other


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(map(str, arguments)))


def test_the_command_fetches_only_the_graphs(cloned, tmp_path, fetched, capsys):
    out = tmp_path / "voice.gguf"
    run_command(RECORDING, out, "--json")
    assert_same(omni.Voice.load(out), cloned)
    assert fetched == [SPEECH_TOKENIZER, SPEAKER_ENCODER]
    seconds = cloned.audio.duration
    assert json.loads(capsys.readouterr().out) == {
        "voice": str(out),
        "tokens": 54,
        "seconds": seconds,
    }


def test_the_command_replaces_a_voice_beside_the_model_but_no_weights(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    with refusal(omni.Error, "also an input"):
        run_command(RECORDING, next(folder.glob("*.gguf")), "-m", folder)
    for _ in range(2):
        run_command(RECORDING, folder / "voice.gguf", "-m", folder)


def test_the_command_with_a_local_model(cloned, tiny_folder, assets, tmp_path, fetched):
    for index, source in enumerate((assets, next(tiny_folder.glob("*.gguf")), "synthetic:tiny")):
        run_command(RECORDING, tmp_path / str(index), "-m", source)
        assert_same(omni.Voice.load(tmp_path / str(index)), cloned)
    with refusal(omni.ModelError, "no such file"):
        run_command(RECORDING, tmp_path / "voice.gguf", "-m", tmp_path / "absent")
    with refusal(omni.Error, "also an input"):
        run_command(assets / CLIP, assets / CLIP)
    assert not fetched
