"""One item runs at a time on a stream, and what waits for it or cuts in must not hang."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import kit
import numpy as np

import omni_cpp as omni
from omni_cpp._native import probe

PATIENCE = 60  # seconds; only a hang reaches it


@contextmanager
def amid_audio(model, action):
    def observer(*_):
        action()

    probe.observe(model._native, {"audio.layer0"}, observer)
    try:
        yield
    finally:
        probe.observe(model._native, set(), None)


def test_an_interruption_does_not_wait_for_another_thread(tiny):
    holding, done = threading.Event(), threading.Event()
    with tiny.session() as chat, ThreadPoolExecutor(1) as pool:
        chat.prefill("Hello")
        with amid_audio(tiny, lambda: (holding.set(), done.wait(PATIENCE))):
            other = pool.submit(tiny.encode_audio, kit.samples("question.wav"))
            assert holding.wait(PATIENCE)
            events = chat.generate(max_tokens=50)
            threading.Timer(0.05, chat.interrupt).start()
            last, was_held = list(events)[-1], not other.done()
            done.set()
            other.result()
    assert (last, was_held) == (omni.TurnEnd("interrupted"), True)


def test_a_signal_handler_may_call_the_model(tiny):
    sound, inner = kit.samples("question.wav"), []

    def logits():
        return probe.Decoder(tiny._native, 8).feed([1, 2, 3], 0)[0]

    want = tiny.encode_audio(sound)
    before = signal.signal(signal.SIGUSR1, lambda *_: inner.append(logits()))
    try:
        with amid_audio(tiny, lambda: signal.raise_signal(signal.SIGUSR1)):
            assert np.array_equal(tiny.encode_audio(sound), want)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert np.array_equal(inner, [logits()])
