"""A duplex turn's speech runs to its end."""

import numpy as np
import pytest
from probing import ids, of_type, second, summary

import omni_cpp as omni
from omni_cpp._native import probe

END = 6561


def last_unit(model, wants_to_end, **sampling):
    """The events of a turn's last unit, whose TTS decoder would end at the given draws."""
    draws = []

    def steer(_, logits):
        logits = np.zeros_like(logits)
        logits[0, END] = 100 if len(draws) in wants_to_end else -100
        draws.append(logits)
        return logits

    settings = omni.Sampling(force_listen_count=0, flow_steps=1, **sampling)
    with model.session("duplex", sampling=settings, seed=0) as call:
        call.prefill(second(0))
        list(call.generate(force_tokens=ids(model, "<|speak|>123")))
        call.prefill(second(1))
        probe.observe(model._native, {"tts.logits"}, steer)
        try:
            return list(call.generate(force_tokens=ids(model, "<|speak|>456<|turn_eos|>")))
        finally:
            probe.observe(model._native, set(), None)


def spoken(events):
    return [token for event in of_type(events, omni.Speech) for token in event.tokens]


@pytest.mark.parametrize(
    ("wants_to_end", "count", "reason"),
    [
        ({10}, 10, "end"),
        ({40}, 40, "end"),
        ({25, 26, 50, 62}, 62, "end"),  # the model ends each whole second out of habit
        (range(25, 200), 30, "end"),
        ((), 100, "limit"),
    ],
)
def test_the_last_unit_speaks_what_is_owed(tiny, wants_to_end, count, reason):
    events = last_unit(tiny, wants_to_end)
    assert (len(spoken(events)), events[-1]) == (count, omni.TurnEnd(reason))
    speech = of_type(events, omni.Speech)
    assert len(speech) >= count // 25  # each second can be played while the next is made
    # The turn's three opening silences, and what the unit before held back, come out too.
    assert sum(len(event.samples) for event in speech) == 960 * (count + 3 + 4)


def test_the_reference_cuts_it_at_a_second(tiny):
    cut = last_unit(tiny, {40}, finish_speech=False)
    assert (spoken(cut), cut[-1]) == (spoken(last_unit(tiny, {40}))[:25], omni.TurnEnd("end"))
    assert summary(last_unit(tiny, {10}, finish_speech=False)) == summary(last_unit(tiny, {10}))
