"""Saving, snapshots, notes and resets lose nothing, and leave a reply alone."""

import os
import subprocess
import sys

import numpy as np
import pytest
from conversations import MODES, give, open_session, talk
from probing import golden_voice, ids, of_type, second, summary, text_of

import omni_cpp as omni

LONG = "<|speak|>123456789012345678901234"
LONG_CLIP = omni.Audio(np.tile(second(0).samples, 30))
TURN_MODES = ["chat", "streaming"]


def rows(session):
    return session._native.keys.tolist()


def begin_reply(model, session):
    give(session, 0)
    return session.generate(force_tokens=ids(model, LONG))


@pytest.mark.parametrize(
    ("mode", "call"),
    [(mode, call) for mode in MODES for call in ("save", "remember")]
    + [(mode, "snapshot") for mode in TURN_MODES],
)
def test_a_reply_goes_on(tiny, tmp_path, mode, call):
    arguments = {"save": [tmp_path / "saved"], "remember": ["A note."], "snapshot": []}[call]
    with open_session(tiny, mode) as plain, open_session(tiny, mode) as session:
        want, got = summary(begin_reply(tiny, plain)), []
        for event in begin_reply(tiny, session):
            if len(got) < 2:
                getattr(session, call)(*arguments)
            got.append(event)
        assert summary(got) == want
        if call == "remember":
            plain.remember("A note.")
            plain.remember("A note.")
        later = talk(plain, [1])
        assert talk(session, [1]) == later
        if call == "save":
            assert talk(tiny.resume(tmp_path / "saved"), [1]) == later


@pytest.mark.parametrize("mode", TURN_MODES)
@pytest.mark.parametrize("ending", ["drop", "close", "interrupt"])
def test_saving_does_not_finish_a_reply_that_was_left(tiny, tmp_path, mode, ending):
    with tiny.session(mode) as session:
        events = begin_reply(tiny, session)
        said = next(events).text
        if ending == "drop":
            del events
        else:
            events.close() if ending == "close" else session.interrupt()
        session.save(tmp_path / "saved")
    assert tiny.resume(tmp_path / "saved").transcript[-1].text == said


@pytest.mark.parametrize("mode", TURN_MODES)
def test_a_reply_can_be_interrupted_after_a_save(tiny, tmp_path, mode):
    with tiny.session(mode) as session:
        events = begin_reply(tiny, session)
        next(events)
        session.save(tmp_path / "saved")
        session.interrupt()
        assert list(events) == [omni.TurnEnd("interrupted")]


@pytest.mark.parametrize("mode", MODES)
def test_a_note_that_cannot_fit_is_refused_at_once_during_a_reply(tiny, mode):
    with tiny.session(mode, context=300, sampling=omni.Sampling(force_listen_count=0)) as session:
        events = begin_reply(tiny, session)
        with pytest.raises(omni.ContextFull):
            session.remember("word " * 300)
        assert "12345678" in text_of(list(events))


@pytest.mark.parametrize("mode", MODES)
def test_notes_that_wait_for_a_reply_are_counted_together(tiny, mode):
    with tiny.session(mode, context=400, sampling=omni.Sampling(force_listen_count=0)) as session:
        events = begin_reply(tiny, session)
        session.remember("7" * 160)
        with pytest.raises(omni.ContextFull):
            session.remember("8" * 160)
        assert "12345678" in text_of(list(events))


@pytest.mark.parametrize("mode", TURN_MODES)
def test_a_note_whose_room_the_reply_took_is_not_lost(tiny, tmp_path, mode):
    with tiny.session(mode, context=300) as session:
        session.prefill("Hi")
        events = session.generate(force_tokens=ids(tiny, "1" * 220 + "<|im_end|>"))
        session.remember("7" * 80)
        assert list(events)[-1] == omni.TurnEnd("end")
        session.save(tmp_path / "saved")
        for each in (session, tiny.resume(tmp_path / "saved")):
            each.prefill("Go")
            if mode == "chat":
                with pytest.raises(omni.ContextFull):
                    each.generate()
            else:
                list(each.generate(force_tokens=[0]))
                assert "7" * 80 in tiny.detokenize(rows(each))
            each.reset()
            each.prefill("Hi")
            list(each.generate(force_tokens=[0]))
            assert "7" not in tiny.detokenize(rows(each))


def test_a_resumed_session_refuses_long_sound_by_its_own_context(tiny, tmp_path):
    tiny.session(context=9000).save(tmp_path / "saved")
    with pytest.raises(omni.ContextFull, match=r"about 9,500 tokens, but the context holds 9,000"):
        tiny.resume(tmp_path / "saved").prefill(omni.Audio(np.zeros(950 * 16000, np.int16)))


@pytest.mark.parametrize("mode", TURN_MODES)
def test_a_snapshot_during_a_reply_marks_the_point_before_it(tiny, mode):
    with open_session(tiny, mode) as session, open_session(tiny, mode) as twin:
        events = begin_reply(tiny, session)
        next(events)
        session.remember("A note.")
        snapshot = session.snapshot()
        list(events)
        session.restore(snapshot)
        give(twin, 0)
        twin.remember("A note.")
        assert summary(session.generate(max_tokens=6)) == summary(twin.generate(max_tokens=6))
        assert rows(session) == rows(twin)


@pytest.mark.parametrize("mode", TURN_MODES)
def test_snapshots_can_be_restored_in_any_order(tiny, mode):
    def walk(count):
        """A session after some steps, and a snapshot from before each and after the last."""
        session = tiny.session(mode, seed=3, system="Be brief.")
        session.prefill("Hi")
        steps = [
            lambda: session.remember("First."),
            lambda: list(session.generate(max_tokens=12)),
            lambda: session.remember("Second."),
        ]
        snapshots = [session.snapshot()]
        for step in steps[:count]:
            step()
            snapshots.append(session.snapshot())
        return session, snapshots

    def state(session):
        before = session.tokens, [line.text for line in session.transcript]
        session.prefill("More")
        list(session.generate(force_tokens=[0]))
        return *before, rows(session)

    twins = [state(walk(count)[0]) for count in range(4)]
    for first in range(4):
        for last in range(4):
            session, snapshots = walk(3)
            session.restore(snapshots[first])
            session.restore(snapshots[last])
            assert state(session) == twins[last], (first, last)


@pytest.mark.parametrize("mode", TURN_MODES)
def test_a_later_snapshot_gives_the_logits_that_it_had(tiny, mode):
    with open_session(tiny, mode) as session, open_session(tiny, mode) as twin:
        talk(twin, [0])
        give(session, 0)
        before = session.snapshot()
        list(session.generate(max_tokens=6))
        after = session.snapshot()
        session.restore(before)
        list(session.generate(force_tokens=ids(tiny, "987")))
        session.restore(after)
        assert talk(session, [1]) == talk(twin, [1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("has_input", [False, True])
def test_a_pending_interrupt_is_saved(tiny, tmp_path, mode, has_input):
    with open_session(tiny, mode) as session:
        list(begin_reply(tiny, session))
        if has_input:
            give(session, 1)
        session.interrupt()
        session.save(tmp_path / "saved")
        results = []
        for each in (session, tiny.resume(tmp_path / "saved")):
            if not has_input:
                give(each, 1)
            results.append(summary(each.generate(max_tokens=6)))
    assert results[0] == results[1]
    assert (omni.TurnEnd("interrupted") in results[0]) == (has_input or mode == "duplex")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", MODES)
def test_a_reloaded_twin_follows_every_kind_of_operation(tiny, tmp_path, mode, seed):
    def answer(session):
        return summary(session.generate(max_tokens=4))

    def half_an_answer(session):
        return summary([next(session.generate(max_tokens=14))])

    operations = [
        lambda session: give(session, 1),
        lambda session: session.prefill("Go on."),
        answer,
        answer,
        half_an_answer,
        lambda session: session.remember("No."),
        lambda session: session.interrupt(),
    ]

    def outcome(operation, session):
        try:
            result = operation(session)
        except omni.Error as error:
            result = str(error)
        session.save(tmp_path / "saved")
        return result, rows(session), session.tokens, session.logits.tobytes()

    sampling = omni.Sampling(force_listen_count=0, flow_steps=1, finish_speech=False)
    speak = mode == "duplex"
    session = tiny.session(mode, speak=speak, sampling=sampling, seed=seed, context=260)
    session.save(tmp_path / "saved")
    for index in np.random.default_rng(seed).integers(len(operations), size=20):
        twin = tiny.resume(tmp_path / "saved")
        assert outcome(operations[index], twin) == outcome(operations[index], session)


@pytest.mark.parametrize(
    ("mode", "other", "options", "cause"),
    [
        ("chat", "streaming", {"window": omni.Window("context")}, "for duplex"),
        ("duplex", "streaming", {"window": omni.Window("context")}, "for duplex"),
        ("streaming", "duplex", {"voice": golden_voice("short", audio=LONG_CLIP)}, "system prompt"),
    ],
)
def test_a_refused_change_of_mode_keeps_the_conversation(tiny, mode, other, options, cause):
    session, twin = (tiny.session(mode, speak=False, seed=1, context=300, **options) for _ in "12")
    assert talk(session, [0]) == talk(twin, [0])
    with pytest.raises(omni.Error, match=cause):
        session.set_mode(other)
    assert session.mode == mode
    assert talk(session, [1]) == talk(twin, [1])


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_needs_no_memory(tiny_folder, mode):
    program = f"""
import resource, omni_cpp as omni
session = omni.Model.load({str(tiny_folder)!r}, device="cpu").session({mode!r}, speak=False, seed=1)
def ask():
    session.prefill("Hi")
    return list(session.generate(max_tokens=4)), session.logits.tobytes()
first = ask()
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))
session.reset()
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
assert ask() == first
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_saved_session_is_private_and_keeps_its_mode(tiny, tmp_path):
    path = tmp_path / "saved"
    tiny.session().save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    tiny.session().save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_what_was_forgotten_is_told_after_a_resume(tiny, tmp_path):
    with tiny.session("duplex", speak=False, context=150) as call:
        for index in range(30):
            before = call.context_length
            call.prefill(second(index))
            if call.context_length < before:
                break
            list(call.generate(force_listen=True))
        call.save(tmp_path / "saved")
        (told,) = of_type(call.generate(force_listen=True), omni.Forgot)
    assert next(tiny.resume(tmp_path / "saved").generate(force_listen=True)) == told


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_forked_during_generation_can_use_the_model(tiny_folder):
    program = f"""
import os, signal, sys, threading, time, omni_cpp as omni
model = omni.Model.load({str(tiny_folder)!r}, device="cpu", threads=3)
def ask():
    return model.chat("Hi " * 50, seed=1, max_tokens=4).tokens
want, busy = ask(), model.session()
def work():
    while True:
        busy.reset()
        busy.prefill("1" * 2000)
        list(busy.generate(max_tokens=50))
threading.Thread(target=work, daemon=True).start()
for _ in range(10):
    time.sleep(0.02)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        is_right = ask() == want and len(os.listdir("/proc/self/task")) >= 3
        sys.exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
