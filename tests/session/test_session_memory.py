"""A conversation's memory, files and work follow what it holds."""

import kit
import numpy as np
import pytest
from conversations import resident_megabytes
from probing import tapped

import omni_cpp as omni
from omni_cpp._native import probe, runtime

PHOTO = omni.Image(np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8))


def test_a_short_session_holds_little_of_its_context(tiny, pytestconfig):
    def ask():
        session = tiny.session(context=100_000)
        session.prefill("Hi")
        list(session.generate(max_tokens=10))
        return session

    ask()
    before, sessions = resident_megabytes(), [ask() for _ in range(10)]
    if pytestconfig.getoption("device") == "cpu":
        assert (resident_megabytes() - before) / len(sessions) < 1


@pytest.mark.parametrize("max_slices", [1, 2])
def test_a_chat_keeps_only_what_the_model_sees_of_a_photo(tiny, tmp_path, max_slices):
    want = tiny.encode_image(PHOTO, max_slices)
    with tiny.session(max_slices=max_slices) as session:
        session.prefill(PHOTO)
        session.save(tmp_path / "saved")
        assert (tmp_path / "saved").stat().st_size < len(want) * 650_000
        for each in (session, tiny.resume(tmp_path / "saved")):
            with tapped(tiny, "decoder.input") as seen:
                list(each.generate(max_tokens=1))
            is_picture = each._native.keys < 0
            assert np.array_equal(
                np.concatenate(seen["decoder.input"])[is_picture], np.vstack(want)
            )


def test_a_later_video_unslices_a_photo_that_was_shrunk(tiny):
    video = omni.Video(kit.MEDIA / "clip.mp4")
    with tiny.session() as session, tapped(tiny, "decoder.input") as seen:
        session.prefill(PHOTO)
        session.prefill(video)
        list(session.generate(max_tokens=1))
        first = np.concatenate(seen["decoder.input"])[session._native.keys < 0][:64]
    assert np.array_equal(first, tiny.encode_image(PHOTO, 1)[0])


@pytest.mark.parametrize("seed", range(5))
def test_a_message_is_refused_exactly_when_the_history_cannot_fit(tiny, seed):
    """The quick bound on a history's length never lets too much in, nor turns too little away."""
    random = np.random.default_rng(seed)
    picture, sound = omni.Image(np.zeros((8, 8, 3), np.uint8)), omni.Audio(np.zeros(5000))
    choices, history = ["Hi", "\n\n", "a b " * 9, "<think>x</think>y", picture, sound], []
    with tiny.session(context=1500, system="Be brief.") as session:
        with pytest.raises(omni.ContextFull, match=r"context=\d+") as refusal:
            while True:
                parts = [choices[index] for index in random.integers(len(choices), size=2)]
                role = "assistant" if len(history) % 2 else "user"
                history.append({"role": role, "content": parts})
                session.prefill(*parts, role=role)
        list(session.generate(max_tokens=1, tts_template=False))
        assert session.context_length <= 1500
    roomy = int(str(refusal.value).split()[-1])
    assert tiny.chat(history, system="Be brief.", context=roomy, max_tokens=1).reason == "limit"
    assert int(str(refusal.value).split()[3]) > 1500


def test_a_chats_kv_cache_is_sized_by_its_request(tiny):
    def reserved_tokens(**options):
        with tiny.session(seed=0) as session:
            session.prefill("Hi")
            list(session.generate(**options))
            tokens = session._take_prefix().bytes / runtime.session_bytes(
                tiny._native, 1, False, False
            )
            return tokens - session.usage.input_tokens

    assert reserved_tokens(max_tokens=10) == 10
    assert reserved_tokens(sampling=omni.Sampling(length_penalty=0.01), max_tokens=-1) == 256
    assert reserved_tokens(force_tokens=[40] * 300) == 300


def test_a_kv_cache_that_grows_changes_nothing(tiny):
    """It grows in the middle of the first reply, and at the start of the second."""
    tokens = np.random.default_rng(0).integers(40, 100, 300).tolist()
    with tiny.session(seed=0) as session:
        for words in ("Hi", "More " * 100):
            session.prefill(words)
            list(session.generate(force_tokens=tokens))
            whole = probe.Decoder(tiny._native, session.context_length)
            assert np.array_equal(session.logits, whole.feed(session._native.keys.tolist(), 0)[0])
        assert session.usage.cached_tokens > 0
