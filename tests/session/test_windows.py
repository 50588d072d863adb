"""Every window lets a conversation run on, and says what it forgot."""

import pytest
from probing import ids, of_type, second, text_of

import omni_cpp as omni

CONTEXT = 400
WINDOWS = {
    "automatic": None,
    "basic": omni.Window("basic"),
    "basic with low marks": omni.Window("basic", high=200, low=150),
    "basic with marks past the context": omni.Window("basic", high=8000, low=6000),
    "context": omni.Window("context", units=4, previous=0),
    "context past the context": omni.Window("context", units=500),
}
SLIDING = [
    (mode, name)
    for mode in ("streaming", "duplex")
    for name in WINDOWS
    if mode == "duplex" or not name.startswith("context")
]


def exchange(model, session, index, interrupted=False):
    session.prefill("Tell me.", *[second(index)] * (index % 4 == 0))
    said = "<|speak|>123<|turn_eos|>" if session.mode == "duplex" else "12345<|im_end|>"
    if interrupted:
        session.interrupt()
    return list(session.generate(force_tokens=ids(model, said)))


@pytest.mark.parametrize("interrupts", [False, True])
@pytest.mark.parametrize(("mode", "name"), SLIDING)
def test_ten_times_the_context(tiny, mode, name, interrupts):
    options = {"system": "Be brief.", "speak": False}
    session = tiny.session(mode, window=WINDOWS[name], context=CONTEXT, **options)
    session.remember("The code is 1234.")
    forgotten, index = 0, 0
    while forgotten < 10 * CONTEXT:
        assert index < 1000
        before = session.context_length
        events = exchange(tiny, session, index, interrupts and index % 2 == 1)
        told = sum(event.tokens for event in of_type(events, omni.Forgot))
        assert omni.TurnEnd("limit") not in events
        assert 0 < session.context_length + told - before < 100 + 100 * (index == 0)
        assert session.context_length <= CONTEXT
        forgotten, index = forgotten + told, index + 1
    kept = tiny.detokenize([key for key in session._native.keys if key >= 0])
    assert "Be brief." in kept and "The code is 1234." in kept


@pytest.mark.parametrize(("mode", "name"), SLIDING)
def test_the_events_add_up_to_what_left(tiny, mode, name):
    sliding = tiny.session(mode, window=WINDOWS[name], context=CONTEXT, speak=False)
    whole = tiny.session(mode, window=omni.Window("off"), speak=False)
    forgotten = 0
    for index in range(30):
        forgotten += sum(e.tokens for e in of_type(exchange(tiny, sliding, index), omni.Forgot))
        assert not of_type(exchange(tiny, whole, index), omni.Forgot)
        assert sliding.context_length + forgotten == whole.context_length
    assert forgotten > 0


@pytest.mark.parametrize("mode", ["chat", "streaming", "duplex"])
def test_without_a_window_a_full_context_is_refused_until_a_reset(tiny, mode):
    with tiny.session(mode, window=omni.Window("off"), context=CONTEXT, speak=False) as session:
        for _ in range(10):
            with pytest.raises(omni.ContextFull, match="larger"):
                for index in range(CONTEXT):
                    exchange(tiny, session, index)
            assert index > 3
            session.reset()


@pytest.mark.parametrize("max_tokens", [None, -1])
def test_a_long_streaming_reply_slides_the_window_rather_than_stop(tiny, max_tokens):
    long = "1234567890" * 45
    with tiny.session("streaming", context=600) as session:
        for index in range(8):
            exchange(tiny, session, index)
        session.prefill("Count.")
        snapshot = session.snapshot()
        for _ in range(2):
            forced = ids(tiny, f"{long}<|im_end|>")
            events = list(session.generate(force_tokens=forced, max_tokens=max_tokens))
            assert (text_of(events), events[-1]) == (long, omni.TurnEnd("end"))
            session.restore(snapshot)
            kept = tiny.detokenize([key for key in session._native.keys if key >= 0])
            assert kept.startswith("<|im_start|>user\n") and kept.endswith("Count.")
        cut = list(session.generate(force_tokens=ids(tiny, long * 2)))
        assert cut[-1] == omni.TurnEnd("limit")
        assert text_of(exchange(tiny, session, 1)) == "12345"
