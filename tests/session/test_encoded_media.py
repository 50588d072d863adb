"""Media that was encoded beforehand stands for the media itself."""

import kit
import numpy as np
import pytest
from probing import second, summary

import omni_cpp as omni

LARGE = omni.Image(kit.MEDIA / "large.png")
QUESTION = omni.Audio(kit.MEDIA / "question.wav")
SAMPLING = omni.Sampling(force_listen_count=0, flow_steps=1, min_tokens=24)


@pytest.fixture(scope="module")
def without_towers(tiny_folder, load):
    return load(tiny_folder, precision="exact", vision=False, audio=False, speech=False)


def logits_after(model, mode, *parts):
    with model.session(mode, speak=False, sampling=SAMPLING, seed=0, image_ids=True) as session:
        session.prefill(*parts)
        list(session.generate(max_tokens=3))
        return session.logits.tobytes()


def test_encoded_media_stands_for_the_media(tiny, without_towers):
    picture, sound = tiny.encode(LARGE), tiny.encode(QUESTION)
    assert picture.columns > 0
    want = logits_after(tiny, "chat", LARGE, "and", QUESTION)
    assert logits_after(without_towers, "chat", picture, "and", sound) == want
    frame = tiny.encode(omni.Image(LARGE.pixels, max_slices=1))
    for mode in ("streaming", "duplex"):
        assert logits_after(tiny, mode, frame, second(0)) == logits_after(
            tiny, mode, LARGE, second(0)
        )
        with pytest.raises(omni.Error, match="encoded sound is for chat"):
            logits_after(tiny, mode, sound)


def test_a_saved_chat_keeps_its_encoded_media(tiny, tmp_path):
    with tiny.session(seed=1) as session:
        session.prefill(tiny.encode(LARGE), tiny.encode(QUESTION))
        session.save(tmp_path / "chat")
        want = summary(session.generate(max_tokens=5))
    assert summary(tiny.resume(tmp_path / "chat").generate(max_tokens=5)) == want


def test_encoded_media_that_does_not_fit_is_refused(tiny):
    rows = tiny.encode(LARGE).rows
    for part, cause in [
        (omni.EncodedImage(rows, 0), "grid"),
        (omni.EncodedImage(rows[:3], 5), "grid"),
        (omni.EncodedImage(rows[0]), "views, tokens, hidden"),
        (omni.EncodedImage(rows[:1, :0]), "whole tokens"),
        (omni.EncodedImage(rows[:1, :, :5]), "same model"),
        (omni.EncodedAudio(rows[0] * np.nan, 1), "NaN"),
        (omni.EncodedAudio(rows, 1), "tokens, hidden"),
    ]:
        with pytest.raises(omni.MediaError, match=cause):
            tiny.chat([part])
    with pytest.raises(omni.Error, match="cannot encode a str"):
        tiny.encode("cat.jpg")
