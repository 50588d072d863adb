"""Sessions that share passes or a prefix get what they get alone."""

import threading
import time

import kit
import numpy as np
import pytest
from batching import Counts, together
from probing import golden_voice, second, summary, tapped

import omni_cpp as omni
from omni_cpp._native import probe, runtime

FRAME = omni.Image(kit.MEDIA / "frame0.png")
LARGE = omni.Image(kit.MEDIA / "large.png")
QUESTION = omni.Audio(kit.MEDIA / "question.wav")
SAMPLING = omni.Sampling(force_listen_count=0, flow_steps=1, min_tokens=24)


def call(model, index, client=None, meet=lambda: None):
    options = {"speak": True, "sampling": SAMPLING, "context": 256, "client": client}
    results = []
    with model._open("duplex", golden_voice("short"), index, **options) as session:
        for unit in range(4):
            meet()
            if client:
                client.set_deadline(60)
            typed = ["hi"] * (index == 1)
            session.prefill(*[FRAME] * (index >= 2), second(unit + index), *typed)
            events = summary(session.generate(max_tokens=3 + index))
            results.append((events, session.tokens, session.logits.tobytes()))
    return results


def chat(model, index, client=None, meet=lambda: None, **options):
    with model._open("chat", None, index, speak=False, sampling=SAMPLING, client=client) as session:
        session.prefill("word " * 40 * index + "Hello?")
        meet()
        events = summary(session._generate(max_tokens=24, **options))
        return events, session.logits.tobytes()


@pytest.mark.parametrize("seed", range(8))
def test_a_ragged_pass_gives_each_sequence_its_own_result(tiny, seed):
    random = np.random.default_rng(seed)

    def member():
        before, tokens = (random.integers(300, size=random.choice([1, 2, 7, 40])) for _ in "ab")
        hidden = min(len(tokens), random.choice([0, 1, 3, 40]))
        return before.tolist(), tokens.tolist(), int(hidden), bool(random.integers(2))

    members = [member() for _ in range(6)] if seed else [member()] * 3
    results = probe.decode_together(tiny._native, members)
    for (before, tokens, hidden, has_logits), got in zip(members, results, strict=True):
        alone = probe.Decoder(tiny._native, 80)
        alone.feed(before, 0)
        logits, states = alone.feed(tokens, hidden)
        assert got[0].tobytes() == (logits.tobytes() if has_logits else b"")
        assert got[1].tobytes() == states.tobytes()


def test_long_prompts_of_unequal_length_share_a_pass_with_a_decode_step(tiny):
    """All three queue up while the first reply's second step holds the stream."""
    sizes, is_held = [], threading.Event()

    def observer(_, inputs):
        sizes.append(len(inputs))
        if len(sizes) == 2:
            is_held.set()
            give_up = time.monotonic() + 60
            while probe.waiting_steps(tiny._native) < 2 and time.monotonic() < give_up:
                time.sleep(0.001)

    def job(index, _):
        with tiny._open("chat", None, 0, speak=False, client=runtime.Client(tiny._native)) as chat:
            chat.prefill("1" * 30 * index + "?")
            assert index == 0 or is_held.wait(60)
            list(chat._generate(force_tokens=[40] * 4, ahead=32, as_if_sampled=True))
            return chat.usage.input_tokens

    probe.observe(tiny._native, {"decoder.input"}, observer)
    try:
        prompts = together(3, job)
    finally:
        probe.observe(tiny._native, set(), None)
    assert sizes[:3] == [prompts[0], 1, 1 + prompts[1] + prompts[2]]


def test_calls_that_share_passes_get_what_they_get_alone(tiny):
    counts = Counts(tiny)
    got = together(4, lambda index, meet: call(tiny, index, runtime.Client(tiny._native), meet))
    assert counts.shared_steps("prefill", "decode") > 0
    assert counts.shared_steps("tts") > 0
    assert got == [call(tiny, index) for index in range(4)]


@pytest.mark.parametrize("ahead", [1, 32])
def test_replies_that_share_passes_and_are_overtaken_get_what_they_get_alone(tiny, ahead):
    def job(index, meet):
        if index < 4:
            return chat(tiny, index, runtime.Client(tiny._native), meet, ahead=ahead)
        meet()
        return call(tiny, 0, runtime.Client(tiny._native))

    counts = Counts(tiny)
    assert together(5, job) == [*(chat(tiny, index) for index in range(4)), call(tiny, 0)]
    assert counts.shared_steps("prefill", "decode") > 0


def test_plain_sessions_share_no_pass(tiny):
    """In `fast`, company could change their results."""
    counts = Counts(tiny)
    together(4, lambda index, meet: chat(tiny, index, None, meet))
    assert counts.of("steps") > 4 * 24 - 1 and counts.shared_steps() == 0


def test_encoding_vocoding_and_saving_go_through_the_executor(tiny, tmp_path):
    with tiny.session() as session:
        session.prefill("Hi")
        list(session.generate(max_tokens=1))
        for stage, action in [
            ("vision", lambda: tiny.encode(FRAME)),
            ("audio", lambda: tiny.encode(QUESTION)),
            ("flow", lambda: tiny.vocode([1] * 8, golden_voice("short"), flow_steps=1)),
            ("prefill", lambda: session.save(tmp_path / "saved")),
        ]:
            counts = Counts(tiny)
            action()
            assert counts.of("steps", stage) == counts.of("steps") > 0


def test_a_reply_runs_only_as_far_ahead_as_it_may(tiny):
    with tiny.session() as session:
        session.prefill("Hi")
        counts, events = (
            Counts(tiny),
            session._generate(force_tokens=[40] * 50, ahead=5, as_if_sampled=True),
        )
        next(events)
        give_up = time.monotonic() + 60
        while session.usage.output_tokens < 5 and time.monotonic() < give_up:
            time.sleep(0.001)
        time.sleep(0.05)
        assert 5 <= counts.of("steps") <= 6
        assert len(list(events)) == 50


def test_a_client_that_is_cancelled_costs_nothing(tiny):
    counts, client = Counts(tiny), runtime.Client(tiny._native)
    with tiny._open("chat", None, 0, speak=False, client=client) as session:
        session.prefill(LARGE, "Hello?")
        client.cancel()
        assert list(session.generate()) == [omni.TurnEnd("interrupted")]
    with pytest.raises(omni.Error, match="interrupted"):
        client.encode_piece(QUESTION.samples, 3000)
    assert counts.of("steps") == 0


def answer(model, words, prefix=None):
    """The cached tokens, the result, and the prefix that is left."""
    with model.session(seed=3, sampling=SAMPLING) as session:
        session.prefill(FRAME, words)
        events = summary(session._generate(max_tokens=8, prefix=prefix))
        result = events, session.logits.tobytes()
        return session.usage.cached_tokens, result, session._take_prefix()


def test_many_chats_copy_one_prefix_at_once(tiny):
    cached, first, prefix = answer(tiny, "What is this?")
    questions = ["Where is this?", "What is this?", "What is that, " + "please " * 200]
    counts = Counts(tiny)
    got = together(3, lambda index, _: answer(tiny, questions[index], prefix))
    assert counts.of("steps", "vision") == cached == 0
    assert all(64 < cached < prefix.tokens for cached, _, _ in got)
    assert [result for _, result, _ in got] == [answer(tiny, words)[1] for words in questions]
    assert answer(tiny, "What is this?", prefix)[1] == first


def test_a_prefix_is_of_a_chat_on_the_same_model(tiny, tiny_folder, load):
    assert tiny.session()._take_prefix() is None
    with pytest.raises(omni.Error, match="only a chat"):
        tiny.session("duplex", speak=False)._take_prefix()
    with pytest.raises(omni.Error, match="another model"):
        answer(load(tiny_folder, speech=False), "Hi", answer(tiny, "Hi")[2])


def test_a_prompt_takes_the_embeddings_that_it_is_given(tiny, tiny_folder, load):
    blind, client = load(tiny_folder, precision="exact", vision=False), runtime.Client(tiny._native)
    sight, parts = runtime.describe_sight(tiny._native), [LARGE, "and", QUESTION, QUESTION]
    with blind._open("chat", None, 0, speak=False, sight=sight) as session:
        session.prefill(*parts)
        prompt = session._prompt()
        picture, sound = prompt.media
        for wrong in (
            np.zeros((picture.tokens, 3)),
            np.zeros((1, runtime.row_width(tiny._native))),
        ):
            with pytest.raises(omni.MediaError, match="the embeddings are not"):
                picture.provide(wrong)
        views = [client.encode_view(runtime.ImagePart(view, None)) for view in picture.views()]
        picture.provide(np.concatenate(views))
        sound.provide(client.encode_piece(sound.samples, sound.padded_frames))
        with tapped(blind, "audio.layer0") as seen:
            got = summary(session.generate(max_tokens=3))
        assert np.array_equal(session._native.keys[: len(prompt.keys)], prompt.keys)
    with tiny.session(seed=0) as session:
        session.prefill(*parts)
        assert got == summary(session.generate(max_tokens=3)) and not seen
