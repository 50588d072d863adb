"""Drafts save passes of the decoder, and change nothing else."""

from contextlib import contextmanager

import kit
import numpy as np
import pytest
from batching import Counts, together
from probing import golden_voice, ids, second, summary, tapped, text_of

import omni_cpp as omni
from omni_cpp._native import probe, runtime

MODES = ["chat", "streaming", "duplex"]
FRAME = omni.Image(kit.MEDIA / "frame0.png")
CYCLE = "1234567"


@contextmanager
def steered(model, strength=0.8):
    """Makes random weights count through CYCLE, with slips, and speak as a trained model does.

    The token that should follow a row's own gets the best logit if the row's bits say so. Otherwise
    the sampler draws any digit. So some drafts are wrong, and the least change in arithmetic shows.
    """
    cycle, (speak, unit_end) = ids(model, CYCLE), ids(model, "<|speak|><|chunk_eos|>")
    with tapped(model, "decoder.input") as seen:
        probe.Decoder(model._native, 16).feed([*cycle, speak], 0)
    keys = [row.tobytes() for row in seen["decoder.input"][0]]
    following = dict(zip(keys, [*cycle[1:], cycle[0], cycle[0]], strict=True))
    inputs = []

    def observer(name, values):
        if name == "decoder.input":
            inputs[:] = values
            return None
        values = values.copy()
        for row, given in zip(values, inputs[-len(values) :], strict=True):
            token = following.get(given.tobytes(), speak)
            luck = np.random.default_rng(row[:8].view(np.uint32))
            row[token if luck.random() < strength else [*cycle, unit_end]] = row.max() + 20
        return values

    probe.observe(model._native, {"decoder.input", "decoder.logits"}, observer)
    try:
        yield
    finally:
        probe.observe(model._native, set(), None)


def open_session(model, mode, speculate, seed=0, speak=False, **options):
    sampling = omni.Sampling(
        speculate=speculate, force_listen_count=0, flow_steps=1, finish_speech=False
    )
    voice = golden_voice("short") if speak else None
    return model.session(
        mode, system=CYCLE * 2, speak=speak, voice=voice, sampling=sampling, seed=seed, **options
    )


def state(session):
    return session.tokens, session.logits.tobytes(), session._native.keys.tolist(), session.usage


def converse(session, rounds=3, **options):
    """All that the replies show, and the sum of their stats."""
    results, stats = [], []
    for index in range(rounds):
        session.prefill(second(index))
        events = session.generate(max_tokens=6 if session.mode == "duplex" else 30, **options)
        results.append((summary(events), state(session)))
        stats.append(session.stats)
    return results, sum(stats[1:], stats[0])


def compare(model, mode, rounds=3, **options):
    """Checks a conversation against its twin without drafts, and returns its stats."""
    (got, stats), (want, plain) = (
        converse(open_session(model, mode, speculate, **options), rounds)
        for speculate in (True, False)
    )
    assert got == want
    assert plain.drafted_tokens == plain.forced_tokens == 0
    assert stats.decoder_passes + stats.accepted_tokens == plain.decoder_passes
    return stats


@pytest.fixture(
    scope="module",
    params=[
        ("F16", {"precision": "exact"}),
        ("F16", {"precision": "fast"}),
        ("Q4_K_M", {"precision": "fast", "cache": "8-bit"}),
    ],
    ids=["exact", "fast", "quantized"],
)
def any_precision(request, folder_of, load):
    quant, options = request.param
    model = load(folder_of("tiny", quant), vision=False, speech=False, **options)
    if options["precision"] == "fast" and not model.device.startswith("cpu"):
        pytest.skip("on a GPU, the size of a pass chooses its kernels")
    return model


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_gives_the_same_bits_with_and_without_drafts(any_precision, mode):
    with steered(any_precision):
        stats = [compare(any_precision, mode, 4, seed=seed) for seed in range(8)]
    total = sum(stats[1:], stats[0])
    assert len({each.accepted_tokens for each in stats}) > 1, "the seeds made no difference"
    assert 8 < total.accepted_tokens < total.drafted_tokens


@pytest.mark.parametrize("mode", MODES)
def test_speech_is_the_same(tiny, mode):
    def said(speculate):
        with open_session(tiny, mode, speculate, speak=True) as session, steered(tiny, 1):
            return converse(session, 2, sampling=omni.Sampling(speech_temperature=0))

    (got, stats), (want, _) = said(True), said(False)
    assert got == want and stats.accepted_tokens > 0 and stats.stages["tts"] > 0


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("streaming", {"context": 110}),
        ("duplex", {"context": 90}),
        ("duplex", {"window": omni.Window("context", units=2, previous=9)}),
        ("chat", {"context": 170}),
    ],
)
def test_a_window_slides_and_a_context_fills_as_without_drafts(tiny, mode, options):
    with steered(tiny, 0.9):
        for seed in range(3):
            rounds = 2 if mode == "chat" else 8
            assert compare(tiny, mode, rounds, seed=seed, **options).accepted_tokens > 0


def test_a_chats_cache_grows_under_a_draft(tiny):
    def reply(speculate):
        with open_session(tiny, "chat", speculate) as chat, steered(tiny, 1):
            chat.prefill("Go")
            return summary(chat.generate(max_tokens=300)), state(chat), chat.stats.decoder_passes

    *got, passes = reply(True)
    assert [*got, 300] == list(reply(False)) and passes < 100


@pytest.mark.parametrize("mode", ["chat", "streaming"])
@pytest.mark.parametrize("action", ["interrupt", "drop", "save", "restore", "remember"])
def test_a_draft_that_is_cut_short_leaves_no_trace(tiny, tmp_path, mode, action):
    def run(speculate, events_taken):
        session = open_session(tiny, mode, speculate)
        session.prefill("Go")
        before, events = session.snapshot(), session.generate(max_tokens=50)
        taken = [next(events) for _ in range(events_taken)]
        if action == "interrupt":
            session.interrupt()
            taken += events
        elif action == "drop":
            events.close()
        elif action == "save":
            session.interrupt()
            session.save(tmp_path / "saved")
            session = tiny.resume(tmp_path / "saved")
        elif action == "restore":
            session.restore(before)
            taken += session.generate(max_tokens=10)
        else:
            session.remember("A note.")
            taken += events
        return taken, state(session), converse(session, 1)[0]

    with steered(tiny, 1):
        for events_taken in range(1, 5):
            assert run(True, events_taken) == run(False, events_taken)


def test_a_stop_string_within_a_draft(tiny):
    def reply(speculate):
        with open_session(tiny, "chat", speculate) as chat:
            chat.prefill("Go")
            events = list(chat.generate(force_tokens=ids(tiny, CYCLE), stop="45"))
            return text_of(events), events[-1], state(chat), converse(chat, 1)[0]

    assert reply(True) == reply(False)
    assert reply(True)[:2] == ("123", omni.TurnEnd("stop"))


def pass_sizes(model, call, text, *parts, **options):
    with tapped(model, "decoder.input") as seen:
        call.prefill(second(0), *parts)
        list(call._generate(force_tokens=ids(model, text), **options))
    return list(map(len, seen["decoder.input"]))


def test_only_a_unit_within_a_turn_is_guessed(tiny):
    with open_session(tiny, "duplex", True) as call:
        call.catch_up()
        sizes = [
            pass_sizes(tiny, call, text, as_if_sampled=True)
            for text in [
                "<|listen|>",
                "<|listen|>",
                "<|speak|>12<|chunk_eos|>",
                "<|speak|>12<|chunk_eos|>",
                "<|speak|>1<|turn_eos|><|chunk_eos|>",
                "<|listen|>",
            ]
        ]
    assert sizes == [[11], [13], [13, 1, 1, 1], [14, 1, 1], [14, 1, 1], [13]]


def test_forced_tokens_share_one_pass_and_are_counted_apart(tiny):
    with open_session(tiny, "duplex", True) as call:
        call.catch_up()
        assert pass_sizes(tiny, call, "<|speak|>1234<|chunk_eos|>") == [11 + 5]
        stats = call.stats
        assert (stats.decoder_passes, stats.forced_tokens, stats.drafted_tokens) == (1, 6, 0)
        # Typed text lies between the first decision and the token that it chose.
        assert pass_sizes(tiny, call, "<|speak|>12<|chunk_eos|>", "789") == [13, 3 + 1 + 2]
    assert tiny.say("123", sampling=omni.Sampling(flow_steps=1), seed=0).stats.forced_tokens == 3


@pytest.mark.parametrize("mode", MODES)
def test_forced_tokens_give_the_same_bits(any_precision, mode):
    forced = ids(any_precision, "<|speak|>" + CYCLE * 9)
    (got, stats), (want, plain) = (
        converse(open_session(any_precision, mode, speculate), force_tokens=forced)
        for speculate in (True, False)
    )
    assert got == want and stats.forced_tokens == plain.forced_tokens > 0
    assert stats.decoder_passes < plain.decoder_passes / 3


@pytest.mark.parametrize("length", [286, 287, 288, 289])
def test_a_draft_never_moves_the_cut_of_a_long_prompt(any_precision, length):
    def reply(speculate):
        with open_session(any_precision, "chat", speculate) as chat:
            chat.prefill("1")
            padding = length - len(chat._prompt().keys)
            chat.reset()
            chat.prefill("1" * (1 + padding))
            list(chat.generate(force_tokens=ids(any_precision, CYCLE)))
            assert chat.usage.input_tokens == length
            return state(chat)

    assert reply(True) == reply(False)


def test_a_lookup_that_keeps_failing_stops_drafting(tiny):
    """The prompt has every pair and triple of the digits that the reply draws at random."""
    prompt = "".join(np.random.default_rng(0).choice(list(CYCLE), 2000))
    with open_session(tiny, "chat", True) as chat, steered(tiny, 0):
        chat.prefill(prompt)
        list(chat.generate(max_tokens=300))
        assert len(chat.tokens) == 300 and chat.stats.drafted_tokens < 30


def test_damaged_logits_of_a_rejected_draft_do_no_harm(tiny):
    def damage(_, logits):
        logits = logits.copy()
        logits[1:] = np.nan
        return logits

    with open_session(tiny, "chat", True) as chat, open_session(tiny, "chat", False) as plain:
        want = converse(plain, 1, force_tokens=ids(tiny, CYCLE))[0]
        probe.observe(tiny._native, {"decoder.logits"}, damage)
        try:
            assert converse(chat, 1, force_tokens=ids(tiny, CYCLE))[0] == want
        finally:
            probe.observe(tiny._native, set(), None)


def test_drafts_share_passes(tiny):
    """Greedy random weights soon repeat themselves."""

    def reply(index, speculate, client=None, meet=lambda: None):
        sampling = omni.Sampling(speculate=speculate, temperature=0, repetition_penalty=0.01)
        forced = ids(tiny, CYCLE * 9) if index == 0 else None
        with tiny._open("chat", None, 0, speak=False, sampling=sampling, client=client) as chat:
            chat.prefill("word " * index + "Hello?")
            meet()
            events = summary(chat._generate(max_tokens=60, force_tokens=forced, ahead=32))
            return (events, state(chat)), chat.stats.accepted_tokens

    counts = Counts(tiny)
    got = together(4, lambda index, meet: reply(index, True, runtime.Client(tiny._native), meet))
    assert counts.shared_steps("prefill", "decode") > 0
    assert sum(accepted for _, accepted in got) > 10
    assert [result for result, _ in got] == [reply(index, False)[0] for index in range(4)]
