"""Duplex and streaming, beyond their goldens: long calls, windows, notes and transcripts."""

import kit
import numpy as np
import pytest
from probing import ids, of_type, second, summary, tapped, text_of

import omni_cpp as omni
from omni_cpp._native import probe

EAGER = omni.Sampling(force_listen_count=0, flow_steps=1)
FRAME = omni.Image(kit.MEDIA / "frame0.png")


def unit(call, *parts, say=None, model=None, **options):
    call.prefill(*parts)
    return list(call.generate(force_tokens=say and ids(model, say), **options))


def rows(session):
    return session._native.keys.tolist()


def test_a_forced_listen_leaves_the_context_of_a_sampled_one(tiny):
    logits = np.zeros(508, np.float32)
    logits[ids(tiny, "<|listen|>")] = 100
    results = []
    for forced in (False, True):
        with tiny.session("duplex", sampling=EAGER, speak=False) as call:
            with tapped(tiny, replace={"decoder.logits": logits}):
                assert unit(call, FRAME, second(0), force_listen=forced) == [omni.Listen()]
            unit(call, second(1), say="<|listen|>", model=tiny)
            results.append((rows(call), call.logits.tobytes()))
    assert results[0] == results[1]


def test_a_listening_unit_is_one_pass(tiny):
    with tiny.session("duplex", sampling=EAGER) as call:
        unit(call, FRAME, second(0), say="<|listen|>", model=tiny)
        with tapped(tiny, "decoder.input") as seen:
            unit(call, FRAME, second(1), say="<|listen|>", model=tiny)
    assert list(map(len, seen["decoder.input"])) == [79]


def test_short_audio_waits_and_frames_alone_do_not_shift_it(tiny):
    def heard(units):
        with tiny.session("duplex", speak=False) as call, tapped(tiny, "audio.encoder") as seen:
            for parts in units:
                assert unit(call, *parts, force_listen=True) == [omni.Listen()]
        return np.concatenate(seen["audio.encoder"])

    halves = [[omni.Audio(half)] for half in np.split(second(1).samples, 2)]
    assert np.array_equal(heard([[second(0)], [second(1)]]), heard([[FRAME], [second(0)], *halves]))


def test_several_prefills_make_one_unit(tiny):
    with (
        tiny.session("duplex", speak=False) as whole,
        tiny.session("duplex", speak=False) as pieces,
    ):
        unit(whole, "Look.", second(0), FRAME)
        pieces.prefill(FRAME)
        pieces.prefill(second(0))
        unit(pieces, "Look.")
        assert rows(whole) == rows(pieces)


@pytest.mark.parametrize("ending", ["forced", "listen", "interrupt"])
def test_an_abandoned_turn_leaves_no_speech_behind(tiny, ending):
    with tiny.session("duplex", sampling=EAGER, seed=1) as call:
        hidden = {"tts.hidden": np.ones((3, 256), np.float32)}
        with tapped(tiny, replace=hidden):
            first = unit(call, second(0), say="<|speak|>123", model=tiny)
            if ending == "interrupt":
                call.interrupt()
            say = "<|turn_eos|><|listen|>" if ending == "listen" else None
            between = unit(call, second(1), say=say, model=tiny, force_listen=ending == "forced")
            again = unit(call, second(2), say="<|speak|>123", model=tiny)
    assert between == [omni.TurnEnd("interrupted"), omni.Listen()][ending == "listen" :]
    assert summary(first) == summary(again)


def test_a_forced_listen_counts_while_sound_waits(tiny):
    with tiny.session("duplex", sampling=EAGER, speak=False) as call:
        unit(call, second(0), say="<|speak|>123", model=tiny)
        assert unit(call, omni.Audio(second(1).samples[:4000]), force_listen=True) == [
            omni.Listen()
        ]
        events = unit(call, second(1), say="<|speak|>4", model=tiny)
    assert events == [omni.TurnEnd("interrupted"), omni.Listen()]


def test_a_call_never_runs_out_of_room(tiny):
    def last_logits(final_sound):
        with tiny.session("duplex", context=200, speak=False, sampling=EAGER, seed=0) as call:
            call.remember("The door code is 1234.")
            head = rows(call)
            for index in range(70):  # past the audio encoder's 30 s, twice
                unit(call, final_sound if index == 69 else second(index))
                assert call.context_length <= 200
            assert rows(call)[: len(head) + 1] == head + ids(tiny, "<unit>")
            assert "1234" in tiny.detokenize(head)
            return call.logits

    first, again, other = (last_logits(second(index)) for index in (0, 0, 5))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other, atol=1e-2)


def test_a_slide_does_not_disturb_speech(tiny):
    """Given the same hidden states, speech is the same with and without slides."""

    def speech(context):
        call = tiny.session("duplex", context=context, sampling=EAGER, seed=0)
        with call, tapped(tiny, replace={"tts.hidden": np.ones((2, 256), np.float32)}):
            events = [
                unit(call, second(index), say="<|speak|>12", model=tiny) for index in range(9)
            ]
            said = [[e for e in each if not isinstance(e, omni.Forgot)] for each in events]
            return [summary(each) for each in said], call.context_length

    (sliding, short), (roomy, long) = speech(100), speech(1000)
    assert sliding == roomy
    assert short < long


def test_a_turn_outlasts_the_speech_decoders_positions(tiny):
    with tiny.session("duplex", sampling=EAGER, seed=0) as call:
        for _ in range(110):  # 40 rows each
            events = unit(call, "go on", say="<|speak|>1234567890123.", model=tiny)
    (speech,) = of_type(events, omni.Speech)
    assert (len(speech.tokens), len(speech.samples)) == (25, 24000)


def test_rotation_does_not_wear_down_a_16_bit_cache(model_of):
    """A key that sits through every slide of its life stays within a few roundings."""
    keys = []
    for precision in ("exact", "fast"):
        decoder = probe.Decoder(model_of("tiny", precision)._native, 600)
        decoder.feed(list(range(300)) * 2, 0)
        before = decoder.cache()[0, 0, :, 590:].astype(np.float32)
        for _ in range(24):  # the context window's default life
            decoder.cut(0, 24)
        keys.append((before, decoder.cache()[0, 0, :, 14:24].astype(np.float32)))
    (exact_before, exact_after), (before, after) = keys
    added = kit.relative_error(after, exact_after) - kit.relative_error(before, exact_before)
    assert added < 2**-11 * np.sqrt(24)


def test_without_a_window_a_full_call_is_refused_unchanged(tiny):
    def run(refused):
        with tiny.session("duplex", window=omni.Window("off"), context=110, seed=0) as call:
            unit(call, second(0))
            for parts, kind in refused:
                with pytest.raises(kind):
                    call.prefill(*parts)
            unit(call, second(1), say="<|listen|>", model=tiny)
            return rows(call), call.logits.tobytes()

    long = omni.Audio(kit.long_speech())
    assert run([]) == run([([FRAME, second(3)], omni.ContextFull), ([long], omni.MediaError)])


def test_streaming_drops_whole_turns(tiny):
    with tiny.session("streaming", system="Be brief.", context=300, seed=0) as session:
        session.remember("One.")
        for index in range(30):
            session.prefill(second(index), chunk=True, last=True)
            if index == 3:
                session.remember("Two.")
            list(session.generate(max_tokens=20))
        text = tiny.detokenize([key for key in rows(session) if key >= 0])
        system = "".join(
            f"<|im_start|>system\n{each}<|im_end|>\n" for each in ("Be brief.", "One.", "Two.")
        )
        assert text.startswith(f"{system}<|im_start|>user\n<|audio_start|>")
        before = rows(session)
        with pytest.raises(omni.ContextFull):
            session.prefill("word " * 300)
        assert rows(session) == before


@pytest.mark.parametrize("low", [None, 399])
def test_a_basic_window_fits_itself_to_a_small_context(tiny, low):
    with tiny.session("streaming", window=omni.Window("basic", low=low), context=400) as session:
        for _ in range(20):
            unit(session, "1" * 30, say="12<|im_end|>", model=tiny)
        assert 100 < session.context_length < 400


def test_streaming_faults_of_the_reference(tiny):
    window = omni.Window("basic", high=120, low=80)
    with tiny.session("streaming", system="Hi", window=window, speak=True) as session:
        empty = unit(session, "Hello", say="<|im_end|>", model=tiny)
        assert (text_of(empty), empty[-1]) == ("", omni.TurnEnd("end"))

        session.prefill("Hello")
        half = ids(tiny, "123456789🦜")  # the limit falls inside the last character
        cut = list(session.generate(force_tokens=half, max_tokens=10, speak=False))
        assert (text_of(cut), cut[-1]) == ("123456789\ufffd", omni.TurnEnd("limit"))

        lengths = []
        for _ in range(8):  # text-only replies count as rounds, so the window evicts
            unit(
                session,
                "Tell me more about it.",
                say="1234567890<|im_end|>",
                model=tiny,
                speak=False,
            )
            lengths.append(session.context_length)
        assert lengths != sorted(lengths)


def test_streaming_resumes_from_a_history(tiny):
    history = [("user", "Hi"), ("assistant", "Hello."), ("user", "Bye")]
    results = []
    for mode in ("chat", "streaming"):
        with tiny.session(mode) as session:
            for role, text in history:
                session.prefill(text, role=role)
            list(session.generate(force_tokens=[0], tts_template=False))
            results.append(rows(session))
    assert results[0] == results[1][:-1]  # chat does not feed its last token


def test_chunks_must_be_whole_seconds(tiny):
    with tiny.session("streaming") as session, pytest.raises(omni.MediaError, match="last=True"):
        session.prefill(omni.Audio(np.zeros(100, np.float32)), chunk=True)


def test_transcript(tiny):
    script = ["<|listen|>", "<|speak|>Hello", "<|speak|> there<|turn_eos|>", "<|speak|>Bye"]
    with tiny.session("duplex", sampling=EAGER, speak=False, context=90) as call:
        for index, say in enumerate(script):
            unit(call, second(index), *(["Hi"] if index == 1 else []), say=say, model=tiny)
    assert call.transcript == [
        omni.Utterance("user", "Hi", 1, 1),
        omni.Utterance("assistant", "Hello there", 1, 3),
        omni.Utterance("assistant", "Bye", 3, 4),
    ]
    with tiny.session() as chat:
        unit(chat, "Hi", say="Hello<|im_end|>", model=tiny)
        asked, answered = chat.transcript
    assert (asked.text, answered.text) == ("Hi", "Hello")
    assert 0 < asked.end < answered.start < answered.end


def test_a_turns_last_chunk_shares_the_pass_of_the_replys_header(tiny, tmp_path):
    def answer(last, is_resumed=False):
        session = tiny.session("streaming", seed=1)
        session.prefill(second(0), chunk=True)
        before = omni.Engine(tiny).status.passes["prefill"]
        session.prefill(second(1), chunk=True, last=last)
        if is_resumed:
            session.save(tmp_path / "turn")
            session = tiny.resume(tmp_path / "turn")
        list(session.generate(max_tokens=10))
        return session.logits.tobytes(), omni.Engine(tiny).status.passes["prefill"] - before

    logits, passes = answer(last=False)
    assert answer(last=True) == (logits, passes - 1)
    assert answer(last=True, is_resumed=True)[0] == logits
