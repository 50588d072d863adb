"""Log-mel features, offline and streamed."""

import copy

import kit
import numpy as np
import pytest

from omni_cpp._native import media, probe
from omni_cpp.errors import Error, MediaError

SPEECH = kit.long_speech()
CLIPS = {
    "short": SPEECH[8000:8800],
    "second": SPEECH[:16000],
    "question": kit.samples("question.wav"),
    "odd": SPEECH[:20601],
    "long": SPEECH[:496_000],
}


def plain_log_mel(signal):
    padded = np.pad(signal.astype(np.float64), 200, mode="reflect")
    frames = padded[160 * np.arange(len(signal) // 160)[:, None] + np.arange(400)]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:400])) ** 2
    return np.log10(np.maximum(power @ media.mel_filters().T, 1e-10))


def noise(count):
    return np.random.default_rng(count).uniform(-1, 1, count).astype(np.float32)


def test_filters():
    kit.assert_perception("audio.filters", media.mel_filters())


@pytest.mark.parametrize("name", CLIPS)
def test_offline_goldens(name):
    clip = CLIPS[name]
    pieces = [probe.offline_mel(clip[at : at + 480_000]) for at in range(0, len(clip), 480_000)]
    kit.assert_perception(f"audio.{name}.mel", np.concatenate(pieces).T)


@pytest.mark.parametrize("count", [0, 1, 160, 161, 479_500, 480_000])
def test_offline_equals_padding_to_thirty_seconds(count):
    clip = noise(count) / 1e5
    clip[-1:] = 1  # the peak that sets the floor may lie past the frames that are kept
    whole = plain_log_mel(np.pad(clip, (0, 480_000 - count)))
    want = (np.maximum(whole, whole.max() - 8)[: -(-count // 160)] + 4) / 4
    np.testing.assert_allclose(probe.offline_mel(clip), want, atol=1e-6)


@pytest.mark.parametrize(("mode", "extra_frames"), [("duplex", 2), ("half_duplex", 0)])
def test_stream_goldens(mode, extra_frames):
    steps = kit.golden("perception")[mode]
    sizes = [step["samples"] for step in steps]
    sizes[0] = 16480 if mode == "duplex" else 16560
    chunks = np.split(np.pad(SPEECH, (560, 0)), np.cumsum(sizes))[:-1]
    stream = probe.MelStream(extra_frames)
    frames = []
    for chunk, step in zip(chunks, steps, strict=True):
        frames.append(stream.push(chunk))
        assert (stream.buffered_samples, len(frames[-1])) == (step["buffer"], step["frames"])
    assert stream.chunk_count == len(steps)
    kit.assert_perception(f"{mode}.mel", np.concatenate(frames))


@pytest.mark.parametrize(
    ("sizes", "click"),
    [
        ([0, 1, 170, 100, 40_000, 16_000, 0, 60_000, 7], 100),
        ([80_000, 16_000, 16_000], 79_999),  # first seen beside the mirrored end
        ([464_000, 16_000, 16_000], 159_990),  # dropped, though a kept frame had seen it
        ([464_000, 16_000, 16_000], 160_020),  # doubled by the mirrored front
    ],
)
def test_stream_equals_recomputing_the_buffer(sizes, click):
    signal = noise(sum(sizes)) / 1e4
    signal[click] = 30
    stream = probe.MelStream(2)
    buffer, start = signal[:0], 0
    for chunk in np.split(signal, np.cumsum(sizes))[:-1]:
        buffer = np.concatenate([buffer, chunk])
        if len(buffer) >= 480_000:
            # The chunk that follows a drop must lie in the buffer for its floor to show.
            while start < 1100:
                stream.push(signal[:0])
                start += 100
            buffer, start = buffer[160_000:], start - 1000
        whole = plain_log_mel(buffer) if len(buffer) else np.zeros((0, 80))
        if len(buffer) >= 80_000:
            whole = np.maximum(whole, whole.max() - 8)
        want = (whole[max(start - 2, 0) : start + 102] + 4) / 4
        np.testing.assert_allclose(stream.push(chunk), want, atol=1e-6)
        start += 100


def test_a_copied_stream_goes_its_own_way():
    stream = probe.MelStream()
    stream.push(SPEECH[:16560])
    saved = copy.copy(stream)
    want = stream.push(SPEECH[16560:32560])
    np.testing.assert_array_equal(saved.push(SPEECH[16560:32560]), want)


def test_row_counts():
    for case in kit.golden("perception")["audio_placeholders"]:
        assert media.audio_row_count(case["samples"]) == case["rows"]


def test_refusals():
    with pytest.raises(Error, match="480001"):
        probe.offline_mel(np.zeros(480_001, np.float32))
    stream = probe.MelStream()
    with pytest.raises(MediaError, match="NaN"):
        stream.push(np.float32([0, np.nan]))
    assert stream.buffered_samples == 0
