"""A session's life: switching, stopping, saving, and sharing a model with others."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import numpy as np
import pytest
from conversations import (
    MODES,
    give,
    go_on,
    open_session,
    resident_megabytes,
    talk,
)
from probing import ids, second, summary, tapped

import omni_cpp as omni
from omni_cpp._native import probe

SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("mode", MODES)
def test_no_state_leaks_between_modes(tiny, mode):
    want = talk(open_session(tiny, mode), range(2))
    for other in MODES:
        with open_session(tiny, other) as session:
            talk(session, [4])
            session.reset() if other == mode else session.set_mode(mode)
            assert (session.mode, session.transcript) == (mode, [])
            assert talk(session, range(2)) == want


def test_sessions_on_threads_have_the_results_they_have_alone(model_of):
    model = model_of("tiny", "fast")

    def run(job):
        with open_session(model, MODES[job % 3], seed=job) as session:
            with pytest.raises(omni.ContextFull):
                session.prefill("word " * 9000)
            return talk(session, [job, job + 1])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(6))) == list(map(run, range(6)))


def test_calls_out_of_order(tiny):
    session = tiny.session()
    with pytest.raises(omni.Error, match="prefill before generate"):
        session.generate()
    session.prefill("Hi")
    with pytest.raises(omni.Error, match="forced token 9999"):
        session.generate(force_tokens=[9999])
    events = session.generate(max_tokens=2)
    session.close()
    session.close()
    session.interrupt()
    for use in (lambda: next(events), lambda: session.prefill("Hi"), session.reset):
        with pytest.raises(omni.Error, match="closed"):
            use()


def during(model, tap, action):
    """Calls `action` when the network first reaches the tap. Returns the taps that it reaches."""
    reached = []

    def observer(name, _):
        reached.append(name)
        if reached.count(tap) == 1 and name == tap:
            action()

    names = {tap, "vision.tower", "audio.encoder", "decoder.logits", "flow.mel"}
    probe.observe(model._native, names, observer)
    return reached


@pytest.fixture
def watched(tiny):
    yield tiny
    probe.observe(tiny._native, set(), None)


def test_a_second_thread_is_refused(watched):
    session, outcome = watched.session(), []

    def intrude():
        with ThreadPoolExecutor(1) as pool:
            outcome.append(pool.submit(session.prefill, "Me too").exception())

    session.prefill("Hi")
    during(watched, "decoder.layer0", intrude)
    assert list(session.generate(max_tokens=1))[-1] == omni.TurnEnd("limit")
    assert isinstance(outcome[0], omni.Error)
    assert "another thread" in str(outcome[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tap", ["vision.layer0", "audio.layer0", "decoder.layer0", "flow.encoder"])
def test_interrupt_stops_within_a_layer(watched, mode, tap):
    with open_session(watched, mode) as session:
        reached = during(watched, tap, session.interrupt)
        give(session, 0)
        events = list(session.generate(force_tokens=ids(watched, "<|speak|>1234<|turn_eos|>")))
        assert reached[-1] == tap
        assert omni.TurnEnd("interrupted") in events
        ((later, _),) = talk(session, [1])
        assert later[-1] != omni.TurnEnd("interrupted")


def test_ctrl_c_stops_a_prefill_and_loses_nothing(tiny):
    main = threading.main_thread().ident
    with tiny.session("streaming", context=100_000) as session:
        threading.Timer(1, signal.pthread_kill, (main, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            session.prefill("1" * 90_000)  # a minute of work
        assert session.context_length > 90_000
        session.reset()
        session.prefill("Hi")
        assert list(session.generate(max_tokens=1))[-1].reason != "interrupted"


@pytest.mark.parametrize("mode", MODES)
def test_an_abandoned_reply_is_an_interrupted_one(tiny, mode):
    results = []
    for abandons in (False, True):
        with open_session(tiny, mode) as session:
            give(session, 0)
            events = session.generate(force_tokens=ids(tiny, "<|speak|>123456789012345"))
            next(events)
            if not abandons:
                session.interrupt()
                list(events)
            results.append(talk(session, [1]))
            assert list(events) == []
    assert results[0] == results[1]


@pytest.mark.parametrize("mode", ["chat", "streaming"])
def test_restore_takes_back_a_reply(tiny, mode):
    with open_session(tiny, mode) as session:
        give(session, 0)
        snapshot = session.snapshot()
        first = summary(session.generate(max_tokens=6))
        session.restore(snapshot)
        assert session.transcript == []
        assert summary(session.generate(max_tokens=6)) == first
        with pytest.raises(omni.Error, match="another conversation"):
            tiny.session(mode).restore(snapshot)
        if mode == "streaming":
            give(session, 1)
            with pytest.raises(omni.Error, match="older than the latest prefill"):
                session.restore(snapshot)


def begin(model, mode, path):
    """A session that is saved between a prefill and its reply, and in duplex in mid-turn."""
    session = open_session(model, mode, context=400)
    session.remember("Be kind.")
    for index in range(4 if mode == "duplex" else 1):
        give(session, index)
        list(session.generate(force_tokens=ids(model, "<|speak|>123")))
    session.prefill("Go on.", second(9), chunk=mode == "streaming")
    session.save(path)
    return session


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_resume_continues_with_the_same_results(model_of, tmp_path, mode, precision):
    model = model_of("tiny", precision)
    session = begin(model, mode, tmp_path / "会话")
    resumed = model.resume(tmp_path / "会话")
    assert (resumed.mode, resumed.transcript) == (mode, session.transcript)
    assert go_on(resumed) == go_on(session)
    assert os.listdir(tmp_path) == ["会话"]


def test_resume_in_another_process(tiny, tiny_folder, tmp_path, pytestconfig):
    want = repr(go_on(begin(tiny, "duplex", tmp_path / "call")))
    code = (
        "import sys, omni_cpp as omni, conversations\n"
        "model = omni.Model.load(sys.argv[1], precision='exact', device=sys.argv[3])\n"
        "print(ascii(conversations.go_on(model.resume(sys.argv[2]))))"
    )
    command = [
        sys.executable,
        "-c",
        code,
        tiny_folder,
        tmp_path / "call",
        pytestconfig.getoption("device"),
    ]
    got = subprocess.check_output(command, cwd=Path(__file__).parents[1] / "support", text=True)
    assert got.strip() == want.encode("ascii", "backslashreplace").decode()


def small_session(model, mode):
    session = model.session(
        mode,
        system="",
        speak=mode == "duplex",
        sampling=omni.Sampling(flow_steps=1),
        seed=1,
        voice=omni.Voice([], [], np.ones(192)),
    )
    session.prefill(
        "a", omni.Audio(kit.samples("talk.wav")[:2000]), chunk=mode == "streaming", last=True
    )
    list(session.generate(force_tokens=ids(model, "<|speak|>1")))
    session.prefill("b")
    return session


@pytest.mark.parametrize("mode", MODES)
def test_files_of_format_version_1_still_open(tiny, mode):
    """They were saved in `fast`, so this also crosses precisions."""
    results = []
    for session in (small_session(tiny, mode), tiny.resume(SAVED / f"{mode}-1.session")):
        with tapped(tiny, "tts.logits") as seen:
            list(session.generate(force_tokens=ids(tiny, "<|speak|>2")))
        lines = [(line.role, line.text) for line in session.transcript]
        results.append(
            (session._native.keys.tolist(), lines, len(seen["tts.logits"]), session.logits)
        )
    assert results[0][:3] == results[1][:3]
    assert kit.relative_error(results[1][3], results[0][3]) < 0.05


def test_wrong_session_files(tiny, folder_of, load, tmp_path):
    path = tmp_path / "call"
    small_session(tiny, "duplex").save(path)
    data = path.read_bytes()
    with pytest.raises(omni.ModelError, match="another model"):
        load(folder_of("tiny", "Q8_0")).resume(path)
    with pytest.raises(omni.ModelError, match="cannot open"):
        tiny.resume(tmp_path / "nothing")
    with pytest.raises(omni.Error, match="cannot write"):
        tiny.session().save(tmp_path / "nothing" / "call")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(omni.Error, match="not a regular file"):
        tiny.session().save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()

    damaged = {b"<html>not found</html>": "not a saved", data[:8] + b"\3" + data[9:]: "upgrade"}
    random = np.random.default_rng(0)
    for at in [*random.integers(12, 400, 60), *random.integers(400, len(data), 20)]:
        damaged[data[:at] + bytes([data[at] ^ 0x84]) + data[at + 1 :]] = "damaged"
        damaged[data[:at]] = "cut off"
    for content, cause in damaged.items():
        path.write_bytes(content)
        with pytest.raises(omni.ModelError, match=cause):
            tiny.resume(path)


def test_opening_and_closing_sessions_leaves_memory_flat(tiny):
    def cycle(count):
        for index in range(count):
            with open_session(tiny, MODES[index % 3]) as session:
                session.prefill("Hi")
                next(session.generate(force_tokens=ids(tiny, "<|speak|>1")))
        return resident_megabytes()

    settled = cycle(20)
    assert cycle(200) - settled < 10  # one session holds more than that


def test_the_gil_is_released(tiny):
    ticks = []
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(tiny.encode_audio, omni.Audio(np.tile(kit.long_speech(), 4)))
        while not work.done():
            ticks.append(time.sleep(0.001))
    assert len(ticks) > 10


def test_a_daemon_thread_at_work_does_not_spoil_the_exit(tiny_folder):
    program = f"""
import threading, omni_cpp as omni
model, busy = omni.Model.load({str(tiny_folder)!r}, device="cpu"), threading.Event()
def chat():
    while True:
        model.chat("Hi", on_event=lambda _: busy.set())
threading.Thread(target=chat, daemon=True).start()
busy.wait()
"""
    for _ in range(3):
        subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
