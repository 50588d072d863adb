"""Long sound and video are refused before they are decoded, with arguments that do fit."""

import re
import tracemalloc
import wave

import numpy as np
import pytest
from recordings import record

import omni_cpp as omni


def silence(path, seconds):
    """A sparse file, so that hours of it cost nothing."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    with open(path, "r+b") as file:
        file.seek(40)
        file.write((seconds * 32000).to_bytes(4, "little"))
        file.truncate(44 + seconds * 32000)
    return path


def cures(model, part, **options):
    """The keywords of each way out that the refusal names."""
    with pytest.raises(omni.ContextFull) as refusal:
        model.chat([part, "What happens?"], **options)
    found = (re.findall(r"(\w+)=(\d+)", each) for each in str(refusal.value).split(", or "))
    return [{name: int(value) for name, value in pairs} for pairs in found if pairs]


def assert_leaves_room(model, part, context=8192, **options):
    with model.session(context=context, **options) as session:
        session.prefill(part, "What happens?")
        session.generate(max_tokens=1)
        assert context / 2 < session.context_length < context - 300


def test_five_hours_are_refused_before_they_are_decoded(tiny, tmp_path):
    tracemalloc.start()
    try:
        found = cures(tiny, omni.Audio(silence(tmp_path / "long.wav", 5 * 3600)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found, peak < 10_000_000) == ([{"start": 0, "end": 716}], True)


def test_fifteen_minutes_of_sound(tiny, tmp_path):
    path = silence(tmp_path / "talk.wav", 900)
    larger, part = cures(tiny, omni.Audio(path))
    assert_leaves_room(tiny, omni.Audio(path), **larger)
    assert_leaves_room(tiny, omni.Audio(path, **part))


@pytest.mark.parametrize(
    ("seconds", "options", "settings"),
    [
        (420, {}, {}),
        (70, {"fps": 2}, {}),
        (70, {"stack_frames": 2}, {}),
        (70, {}, {"context": 2048}),
    ],
)
def test_a_long_video(tiny, seconds, options, settings):
    sound = ("pcm_u8", 4000, [(0, np.zeros(seconds * 4000))])
    data = record("mov", pictures=("mpeg4", 1, range(seconds)), sound=sound)
    larger, fewer, part = cures(tiny, omni.Video(data, **options), **settings)
    assert_leaves_room(tiny, omni.Video(data, **options), **larger)
    for cure in (fewer, part):
        assert_leaves_room(tiny, omni.Video(data, **options, **cure), **settings)


def test_a_resumed_session_keeps_its_larger_context(tiny, tmp_path):
    with tiny.session(context=10240) as session:
        session.save(tmp_path / "saved")
    with tiny.resume(tmp_path / "saved") as session:
        session.prefill(omni.Audio(silence(tmp_path / "talk.wav", 900)))
        session.generate(max_tokens=1)
        assert session.context_length > 9000
