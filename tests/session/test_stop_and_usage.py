"""Stop strings, token counts and reading aloud, which the native runtime does for every caller."""

import kit
import numpy as np
import pytest
from probing import ids, of_type, second, summary, tapped, text_of

import omni_cpp as omni
from omni_cpp._native import probe

QUICK = omni.Sampling(flow_steps=1)
FRAME = omni.Image(kit.MEDIA / "frame0.png", max_slices=1)


def forced(model, text, **options):
    with model.session(seed=0, sampling=QUICK) as chat:
        chat.prefill("Hi")
        events = list(chat.generate(force_tokens=ids(model, text), **options))
        return events, chat.transcript[-1].text, chat.usage


@pytest.mark.parametrize("seed", range(20))
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(seed):
    random = np.random.default_rng(seed)

    def word(length):
        return "".join(random.choice(list("ab字"), length))

    text, stops = word(30), [word(length) for length in random.integers(3, 7, 3)]
    finder, passed = probe.StopStrings(stops), ""
    for end in range(1, len(text) + 1):
        passed += finder.push(text[end - 1])
        if finder.has_matched:
            break
        held = text[len(passed) : end]
        assert not held or any(stop.startswith(held) for stop in stops), "nothing waits in vain"
    starts = [text.find(stop) for stop in stops if stop in text[:end]]
    assert finder.has_matched == any(stop in text for stop in stops)
    assert passed + finder.finish() == text[: min(starts, default=len(text))]


@pytest.mark.parametrize(
    ("stop", "answer", "reason"),
    [
        ("two", "one ", "stop"),
        (["three", "e tw", ""], "on", "stop"),
        ("界", "one two 世", "stop"),
        ("three four", "one two 世界 three", "end"),
        ([], "one two 世界 three", "end"),
    ],
)
def test_an_answer_ends_before_its_stop_string(tiny, stop, answer, reason):
    events, kept, _ = forced(tiny, "one two 世界 three<|im_end|>", stop=stop)
    assert (text_of(events), kept, events[-1]) == (answer, answer, omni.TurnEnd(reason))


def test_thinking_has_no_stop_strings(tiny):
    events, _, usage = forced(tiny, "<think>\nan end</think>\n\nthe end.", stop="end", think=True)
    assert "".join(event.text for event in of_type(events, omni.Reasoning)) == "an end"
    assert text_of(events) == "the "
    assert usage.reasoning_tokens == len(ids(tiny, "<think>\nan end</think>"))


@pytest.mark.parametrize("stop", ["e end", " end", "nd"])
def test_speech_ends_where_the_answer_does(tiny, stop):
    """It is the speech of a reply that ended there, even if that is within a token."""
    text = "This is the end of it"
    answer = text[: text.index(stop)]
    events, _, _ = forced(tiny, text, stop=stop, speak=True)
    want, _, _ = forced(tiny, answer + "<|im_end|>", speak=True)
    assert summary(of_type(events, omni.Speech)) == summary(of_type(want, omni.Speech)) != []


def test_stop_strings_in_a_whole_reply(tiny):
    whole = tiny.chat("Hi", seed=1, max_tokens=30)
    stop = whole.text[12:15]
    cut = tiny.chat("Hi", seed=1, max_tokens=30, stop=stop)
    assert (cut.text, cut.reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert cut.usage.output_tokens < whole.usage.output_tokens


@pytest.mark.parametrize(
    ("mode", "stop", "cause"),
    [
        ("streaming", "x", "in chat"),
        ("chat", ["x"] * 65, "at most 64"),
        ("chat", "x" * 4097, "at most 4096"),
        ("chat", [1], "stop cannot be"),
    ],
)
def test_stop_strings_that_are_refused_lose_nothing(tiny, mode, stop, cause):
    with tiny.session(mode) as session:
        session.prefill("Hi")
        with pytest.raises(omni.Error, match=cause):
            session.generate(stop=stop)
        assert of_type(session.generate(max_tokens=1), omni.TurnEnd)


def test_the_usage_of_a_chat(tiny):
    with tiny.session(seed=0, sampling=QUICK) as chat:
        chat.prefill(FRAME, second(0), "Hi")
        events = chat.generate(force_tokens=ids(tiny, "Yes<|im_end|>"), speak=True)
        first = chat.usage
        assert (first.vision_tokens, first.cached_tokens, first.output_tokens) == (64, 0, 0)
        assert first.input_tokens == chat.context_length
        spoken = sum(len(event.tokens) for event in of_type(events, omni.Speech))
        assert (chat.usage.output_tokens, chat.usage.speech_tokens) == (len(chat.tokens), spoken)

        chat.prefill("More")
        with tapped(tiny, "decoder.input") as seen:
            list(chat.generate(max_tokens=1, speak=True))
        assert chat.usage.audio_tokens == first.audio_tokens >= 10
        assert chat.usage.input_tokens - chat.usage.cached_tokens == len(seen["decoder.input"][0])
        last = chat.usage
    assert chat.usage == last and (first + last).vision_tokens == 128


@pytest.mark.parametrize("mode", ["streaming", "duplex"])
def test_the_usage_of_a_stream_counts_each_input_once(tiny, mode):
    with tiny.session(mode, system="Be brief.", speak=False, seed=0) as session:
        for index in range(3):
            before = session.context_length if index else 0
            session.prefill(FRAME)
            session.prefill(second(index))
            events = session.generate(force_tokens=ids(tiny, "<|listen|><|im_end|>"))
            # A duplex unit that listens is closed by two more tokens at once.
            length = session.context_length
            list(events)
            usage = session.usage
            assert (usage.vision_tokens, usage.input_tokens) == (64, length - before)
            assert usage.output_tokens == len(session.tokens)


def test_reading_aloud_leaves_the_history_alone(tiny):
    def answer(reads):
        with tiny.session(seed=0, sampling=QUICK) as chat:
            chat.prefill("Hi")
            list(chat.generate(max_tokens=3))
            read = list(chat.generate(read_aloud="Good day.")) if reads else []
            chat.prefill("More")
            return summary(chat.generate(max_tokens=3)), read

    (after, read), (alone, _) = answer(True), answer(False)
    said = tiny.say("Good day.", seed=0, sampling=QUICK)
    assert after == alone and text_of(read) == "Good day."
    assert np.array_equal(
        np.concatenate([e.samples for e in of_type(read, omni.Speech)]), said.audio
    )
    with pytest.raises(omni.Error, match="nothing to say"):
        tiny.session().generate(read_aloud=" \n")
