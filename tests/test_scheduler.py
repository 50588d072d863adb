"""Sessions that share a scheduler, a cache or encoded media get what they get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import kit
import numpy as np
import pytest
from probing import golden_voice, second, summary

import omni_cpp as omni
from omni_cpp._native import runtime

FRAME = omni.Image(kit.MEDIA / "frame0.png")
LARGE = omni.Image(kit.MEDIA / "large.png")
QUESTION = omni.Audio(kit.MEDIA / "question.wav")
SAMPLING = omni.Sampling(force_listen_count=0, flow_steps=1, min_tokens=24)


def together(count, job):
    """job(index, meet) on a thread each. `meet` waits for all the others."""
    barrier = threading.Barrier(count, timeout=120)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda index: job(index, barrier.wait), range(count)))


def shared_steps(scheduler, *stages):
    totals = dict(zip(runtime.STAGES, scheduler.totals, strict=True))
    return sum(totals[stage].steps - totals[stage].passes for stage in stages)


def call(model, index, caller=None, meet=lambda: None):
    options = {"speak": True, "sampling": SAMPLING, "context": 256, "caller": caller}
    results = []
    with model._open("duplex", golden_voice("short"), index, **options) as session:
        for unit in range(4):
            meet()
            if caller:
                caller.set_deadline(60)
            typed = ["hi"] * (index == 1)
            session.prefill(*[FRAME] * (index >= 2), second(unit + index), *typed)
            events = summary(session.generate(max_tokens=3 + index))
            results.append((events, session.tokens, session.logits.tobytes()))
    return results


def chat(model, index, caller=None, meet=lambda: None):
    options = {"speak": False, "sampling": SAMPLING, "caller": caller}
    with model._open("chat", None, index, **options) as session:
        session.prefill("word " * 40 * index + "Hello?")
        meet()
        events = summary(session.generate(max_tokens=24))
        return events, session.logits.tobytes()


def test_calls_that_share_passes_get_what_they_get_alone(tiny):
    scheduler = runtime.Scheduler(tiny._native)
    got = together(4, lambda index, meet: call(tiny, index, runtime.Caller(scheduler), meet))
    assert got == [call(tiny, index) for index in range(4)]
    assert shared_steps(scheduler, "prefill", "decode") > 0
    assert shared_steps(scheduler, "tts") > 0


def test_replies_that_share_passes_and_are_overtaken_get_what_they_get_alone(tiny):
    scheduler = runtime.Scheduler(tiny._native)

    def job(index, meet):
        if index < 4:
            return chat(tiny, index, runtime.Caller(scheduler), meet)
        meet()
        return call(tiny, 0, runtime.Caller(scheduler))

    assert together(5, job) == [*(chat(tiny, index) for index in range(4)), call(tiny, 0)]
    assert shared_steps(scheduler, "decode") > 0


def test_a_caller_who_has_left_costs_nothing(tiny):
    scheduler = runtime.Scheduler(tiny._native)
    caller = runtime.Caller(scheduler)
    with tiny._open("chat", None, 0, speak=False, caller=caller) as session:
        session.prefill(LARGE, "Hello?")
        caller.leave()
        assert list(session.generate()) == [omni.TurnEnd("interrupted")]
    with pytest.raises(omni.Error, match="interrupted"):
        caller.encode_piece(QUESTION.samples, 3000)
    assert [total.steps for total in scheduler.totals] == [0] * len(runtime.STAGES)


def test_a_chat_starts_from_the_cache_of_another(tiny):
    def answer(words, reuse):
        session = tiny._open("chat", None, 3, reuse, speak=False, sampling=SAMPLING)
        session.prefill(FRAME, words)
        events = session.generate(max_tokens=8)
        return session, session._native.fed_rows, (summary(events), session.logits.tobytes())

    first, cached, _ = answer("What is this?", None)
    assert cached == 0
    _, cached, got = answer("Where is this?", first)
    assert cached > 64 and got == answer("Where is this?", None)[2]
    with pytest.raises(omni.Error, match="only a chat"):
        answer("Hello", tiny.session("duplex", speak=False))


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
        (omni.EncodedImage(rows[0]), "views, rows, hidden"),
        (omni.EncodedImage(rows[:1, :0]), "whole rows"),
        (omni.EncodedImage(rows[:1, :, :5]), "same model"),
        (omni.EncodedAudio(rows[0] * np.nan, 1), "NaN"),
        (omni.EncodedAudio(rows, 1), "rows, hidden"),
    ]:
        with pytest.raises(omni.MediaError, match=cause):
            tiny.chat([part])
    with pytest.raises(omni.Error, match="cannot encode a str"):
        tiny.encode("cat.jpg")
