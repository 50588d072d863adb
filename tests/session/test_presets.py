"""The makers' system prompts."""

import hashlib

import kit
import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp.presets import duplex_prompt, system_parts

# Digests of the makers' own strings, so that a changed space or comma shows.
SYSTEM = [
    ("audio_assistant", "en", "ad04177778ff"),
    ("audio_assistant", "zh", "58333463e7f2"),
    ("audio_roleplay", "en", "c974a5419fe7"),
    ("audio_roleplay", "zh", "6c67b6f1eef4"),
    ("omni", "en", "5d7c469a75a7"),
    ("omni", "zh", "1135b6327d32"),
    ("voice_cloning", "en", "5bed2ddb085e"),
    ("voice_cloning", "zh", "299c6a8b1cc9"),
    ("call", "en", "ecff9b2ea45b"),
    ("call", "zh", "58333463e7f2"),
]
DUPLEX = [
    ("video_call", "en", "25a2517251b4"),
    ("audio_call", "en", "dc3e63b8b2f0"),
    ("audio_call", "zh", "4702b1f8c384"),
    ("assistant", "en", "1e9ee5e04e6b"),
]
CLIP = omni.Audio(kit.samples("voice.wav"))


def digest(*texts):
    return hashlib.sha256("|".join(texts).encode()).hexdigest()[:12]


def voice_with(clip):
    return omni.Voice([], [], np.zeros(192), clip)


@pytest.mark.parametrize(("preset", "language", "want"), SYSTEM)
def test_system_prompts(preset, language, want):
    for voice in (CLIP, voice_with(CLIP)):
        before, clip, *after = system_parts(preset, language, voice)
        assert clip is CLIP
        assert digest(before, *after) == want


@pytest.mark.parametrize(("preset", "language", "want"), DUPLEX)
def test_duplex_prompts(preset, language, want):
    assert digest(duplex_prompt(preset, language)) == want


def test_the_default_has_no_clip():
    assert system_parts("default", "zh", CLIP) == [
        "You are a helpful assistant. "
        "You can accept audio and text input and output voice and text."
    ]


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("voice", [None, voice_with(None)])
def test_without_a_clip(language, voice):
    for preset in ("audio_assistant", "audio_roleplay"):
        after = system_parts(preset, language, CLIP)[-1]
        assert system_parts(preset, language, voice) == ["Use the <reserved_53> voice.", after]
    assert system_parts("omni", language, voice) == [""]
    for preset in ("voice_cloning", "call"):
        with pytest.raises(omni.Error, match="needs a clip"):
            system_parts(preset, language, voice)


def test_wrong_arguments_name_the_choices():
    with pytest.raises(omni.Error, match="audio_roleplay"):
        system_parts("pirate")
    with pytest.raises(omni.Error, match="en, zh"):
        duplex_prompt("audio_call", "fr")
    with pytest.raises(omni.Error, match="cannot be a str"):
        system_parts("omni", voice="voice.wav")


def logits_after(model, mode, parts, **options):
    with model.session(mode, context=512, seed=0, **options) as session:
        if parts:
            session.prefill(*parts, role="system", special=True)
        session.prefill("Hello.")
        list(session.generate(max_tokens=1))
        return session.logits


@pytest.mark.parametrize("mode", ["chat", "streaming"])
def test_a_speaking_session_uses_audio_assistant(tiny, mode):
    options = {"speak": True, "voice": voice_with(CLIP)}
    own = logits_after(tiny, mode, [], **options)
    for preset, same in (("audio_assistant", True), ("audio_roleplay", False)):
        given = logits_after(tiny, mode, system_parts(preset, "en", CLIP), **options)
        assert np.array_equal(given, own) == same


@pytest.mark.parametrize("mode", ["chat", "streaming"])
def test_the_empty_system_message_is_fed(tiny, mode):
    assert not np.array_equal(
        logits_after(tiny, mode, system_parts("omni")), logits_after(tiny, mode, [])
    )
