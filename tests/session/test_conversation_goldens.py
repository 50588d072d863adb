"""Chat, streaming and duplex against the makers' PyTorch code: every row, logit and decision."""

import kit
import numpy as np
import pytest
from probing import golden_voice, noise, of_type, part, tapped, text_of

import omni_cpp as omni
from omni_cpp._native import probe, runtime

IMAGE, AUDIO = -1, -2
TAPS = ("decoder.logits", "tts.hidden")
# Speech is greedy and cheap here: these tests check only what is handed over to it.
QUIET = {"temperature": 0, "speech_temperature": 0, "flow_steps": 1, "finish_speech": False}


def cases(name):
    every = kit.golden(name)["cases"]
    return pytest.mark.parametrize("case", every, ids=[case["name"] for case in every])


# The goldens list every step's logits, which a tap sees one by one only if nothing is drafted.
with_and_without_drafts = pytest.mark.parametrize(
    "speculate", [False, True], ids=["plain", "drafts"]
)


def rows_of(session):
    return [key if key >= 0 else IMAGE if key % 2 else AUDIO for key in session._native.keys]


def spelled(fed):
    rows = []
    for entry in fed:
        if isinstance(entry, int):
            rows.append(entry)
        else:
            rows += [IMAGE] * entry.get("image", 0) + [AUDIO] * entry.get("audio", 0)
    return rows


def check_step(seen, expect, session, speculate):
    """Compares, and then forgets, the logits and hand-overs since the last step."""
    golden, arrays = kit.golden("chat"), kit.golden_arrays("conversation")
    want = arrays["logits"][slice(*expect.get("logits", (0, 0)))]
    got = [row[0, golden["logit_columns"]] for row in seen.pop("decoder.logits", [])]
    if speculate and len(want):
        want, got = want[-1:], [session.logits[golden["logit_columns"]]]
    assert len(got) == len(want)
    assert np.allclose(np.reshape(got, want.shape), want, rtol=0, atol=2e-3)

    groups = seen.pop("tts.hidden", [])
    if expect.get("tts") is None:
        return
    assert list(map(len, groups)) == [len(group["ids"]) for group in expect["tts"]]
    for hidden, group in zip(groups, expect["tts"], strict=True):
        want = arrays["hidden"][slice(*group["hidden"])]
        assert np.allclose(hidden[:, golden["hidden_columns"]], want, rtol=0, atol=5e-4)


@with_and_without_drafts
@cases("chat")
def test_chat(tiny, case, speculate):
    options, expect = case["options"], case["expect"]
    history = [
        {"role": message["role"], "content": [part(each) for each in message["content"]]}
        for message in case["messages"]
    ]
    recited = None
    if options["teacher_forcing"]:
        recited = (
            history.pop()["content"][0].removeprefix("<|tts_bos|>").removesuffix("<|tts_eos|>")
        )
    opening = {
        "speak": options["generate_audio"],
        "max_slices": options["max_slice_nums"],
        "image_ids": options["use_image_id"],
        "omni_mode": options["omni_mode"],
        "sampling": omni.Sampling(
            repetition_penalty=options["repetition_penalty"],
            min_tokens=options["min_new_tokens"],
            speculate=speculate,
            **QUIET,
        ),
    }
    replying = {
        "max_tokens": options["max_new_tokens"],
        "think": options["enable_thinking"],
        "tts_template": options["use_tts_template"],
    }
    with tiny.session(**opening) as session, tapped(tiny, *TAPS) as seen:
        for message in history:
            session.prefill(*message["content"], role=message["role"])
        events = list(session.generate(read_aloud=recited, **replying))
        check_step(seen, expect, session, speculate)
        if recited:  # the closing <|tts_eos|><|im_end|>\n changes nothing, and is not fed
            assert rows_of(session) == spelled(expect["fed"])[:-3]
            return
        assert rows_of(session) == spelled(expect["fed"])
        assert session.tokens == expect["generated"]
        assert text_of(events) == expect["text"]

    reply = tiny.chat(history, **opening, **replying)
    ended = "token_limit" not in case["branches"]
    assert reply.text == expect["text"]
    assert reply.tokens == expect["generated"][: -1 if ended else None]


@with_and_without_drafts
@cases("duplex")
def test_duplex(tiny, case, speculate):
    options, system = case["options"], case["system"]
    window = {
        "off": {},
        "basic": {
            "high": options["basic_window_high_tokens"],
            "low": options["basic_window_low_tokens"],
        },
        "context": {
            "units": options["context_max_units"],
            "previous": options["context_previous_max_tokens"],
        },
    }[options["sliding_window_mode"]]
    prompt = system["prefix"].removeprefix("<|im_start|>system\n").removesuffix("\n<|audio_start|>")
    call = tiny.session(
        "duplex",
        system=prompt,
        voice=golden_voice("short", audio=system["voice"] and part(system["voice"])),
        window=omni.Window(options["sliding_window_mode"], **window),
        sampling=omni.Sampling(
            force_listen_count=options["force_listen_count"],
            max_unit_tokens=options["max_new_speak_tokens_per_chunk"],
            repetition_penalty=options["text_repetition_penalty"],
            repetition_window=options["text_repetition_window_size"],
            length_penalty=options["length_penalty"],
            listen_scale=options["listen_prob_scale"],
            speculate=speculate,
            **QUIET,
        ),
    )
    assert rows_of(call) == spelled(system["expect"]["fed"])

    with call, tapped(tiny, *TAPS) as seen:
        for unit in case["units"]:
            expect = unit["expect"]
            parts = [part(frame) for frame in unit.get("frames", [])]
            parts += [part(unit["audio"])] if "audio" in unit else []
            call.prefill(*parts, *([unit["text"]] if "text" in unit else []))
            events = list(call.generate(force_listen=unit.get("force_listen", False)))

            assert call.tokens == expect["generated"]
            assert (omni.Listen() in events) == expect["is_listen"]
            assert (omni.TurnEnd("end") in events) == expect["end_of_turn"]
            assert text_of(events) == expect["text"]
            assert not (expect["is_listen"] and of_type(events, omni.Speech))
            assert call.context_length == expect["kv_length"]
            fed, rows = spelled(expect["fed"]), rows_of(call)
            assert rows[-len(fed) :] == fed
            head = len(spelled(system["expect"]["fed"])) - len(
                tiny.tokenize(system["suffix"], True)
            )
            assert rows[head : head + len(expect["refed"])] == expect["refed"]
            check_step(seen, expect, call, speculate)


@with_and_without_drafts
@cases("streaming")
def test_streaming(tiny, case, speculate):
    window = omni.Window(
        "basic", high=case["options"]["window_high"], low=case["options"]["window_low"]
    )
    with tiny.session("streaming", window=window) as session, tapped(tiny, *TAPS) as seen:
        snapshot = None
        for step in case["steps"]:
            expect = step["expect"]
            if step["op"] == "restore":
                session.restore(snapshot)
            elif step["op"] == "prefill":
                session.prefill(
                    *map(part, step["content"]),
                    role=step["role"],
                    chunk=step["audio_mode"] == "chunk",
                    last=step["is_last_chunk"],
                )
            else:
                snapshot = session.snapshot() if step["snapshot"] else snapshot
                check_reply(session, step, seen, speculate)
            assert session.context_length == expect["kv_length"]
            if fed := spelled(expect.get("fed", [])):
                assert rows_of(session)[-len(fed) :] == fed


def check_reply(session, step, seen, speculate):
    expect, pieces = step["expect"], []

    class HandOvers(list):
        """The reference is interrupted once a chunk has reached speech. Its text comes sooner."""

        def append(self, hidden):
            super().append(hidden)
            if len(self) == step["interrupt_after_chunks"]:
                session.interrupt()

    seen["tts.hidden"] = HandOvers()
    sampling = omni.Sampling(
        repetition_penalty=step["repetition_penalty"],
        length_penalty=step["length_penalty"],
        speculate=speculate,
        **QUIET,
    )
    for event in session.generate(
        speak=step["generate_audio"],
        tts_template=step["use_tts_template"],
        think=step["enable_thinking"],
        max_tokens=step["max_new_tokens"],
        sampling=sampling,
    ):
        if isinstance(event, omni.Text):
            pieces.append(event.text)
            if len(pieces) == step["interrupt_after_chunks"] and not step["generate_audio"]:
                session.interrupt()
    assert session.tokens == expect["generated"]
    assert (event == omni.TurnEnd("interrupted")) == bool(step["interrupt_after_chunks"])
    check_step(seen, expect, session, speculate)
    if "pieces" in expect:
        assert pieces == expect["pieces"]
    else:
        assert "".join(pieces) == expect["text"]


@cases("text_sampler")
def test_text_sampler(tiny, case):
    given, options = case["input"], dict(case["options"])
    logits = given["scale"] * noise(given["stream"], given["count"]) + given["mean"]
    for token, value in given["set"]:
        logits[token] = value
    spoken = options.pop("generate_audio", False)
    names = {
        "min_new_tokens": "min_tokens",
        "text_repetition_penalty": "repetition_penalty",
        "text_repetition_window_size": "repetition_window",
        "listen_prob_scale": "listen_scale",
    }
    sampling = omni.Sampling(**{names.get(key, key): value for key, value in options.items()})
    mode = getattr(runtime.Mode, case["mode"])
    early, chances = probe.text_candidates(
        tiny._native, mode, sampling._native(), logits, case["history"], spoken
    )
    assert chances == pytest.approx(dict(case["expect"]["probabilities"]), abs=1e-5)
    if case["mode"] == "duplex":
        assert early == pytest.approx(case["expect"]["chunk_eos_probability"], abs=1e-5)
