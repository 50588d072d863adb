"""However a command is stopped, what the model said is kept."""

import io
import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp.cli import main, signals, speech_file

SIGNALS = [signal.SIGTERM, signal.SIGHUP, signal.SIGINT]
SOUND = omni.Speech(np.full(24000, 0.25, np.float32), [])

each_signal = pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)


@pytest.fixture(autouse=True)
def not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """Runs a command here. Each reply is two seconds of speech, and `act` cuts the second one."""
    monkeypatch.setattr(omni.Model, "load", lambda *_, **__: tiny)
    monkeypatch.chdir(tmp_path)

    def run(act, *arguments):
        actions = iter([lambda: None, act])

        def generate(*_, **__):
            yield from (omni.Text("Hi", []), SOUND)
            next(actions, lambda: None)()
            yield from (SOUND, omni.TurnEnd("end"))

        monkeypatch.setattr(omni.Session, "generate", generate)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\nTwo\nThree\n")))
        return main([*arguments, "--speak", "out.wav"])

    return run


@pytest.mark.parametrize("how", [*SIGNALS, "a closed pipe", "a closed terminal"], ids=str)
def test_a_real_duplex_process_keeps_its_speech(tiny_folder, tmp_path, how):
    command = [sys.executable, "-m", "omni_cpp", "duplex", "-m", tiny_folder, "--threads", "1"]
    omni.media.write_audio(tmp_path / "long.wav", np.full(8000 * 900, 0.1), 8000)
    command += [tmp_path / "long.wav", "--speak", tmp_path / "out.wav", "--seed", "1"]
    ours, theirs = pty.openpty() if how == "a closed terminal" else os.pipe()
    errors = theirs if how == "a closed terminal" else subprocess.PIPE
    with subprocess.Popen(command, stdout=theirs, stderr=errors) as process:
        os.close(theirs)
        with open(ours, "rb") as output:
            while b"[0:0" in (line := output.readline()) or not line.startswith(b"["):
                assert line
            if how in SIGNALS:
                process.send_signal(how)
                output.read()
        if how == "a closed terminal":
            process.send_signal(signal.SIGHUP)
        told = process.communicate(timeout=120)[1] or b""
    statuses = {"a closed pipe": [141], "a closed terminal": [1, 129, -signal.SIGHUP]}
    assert process.returncode in (statuses.get(how) or [128 + how])
    assert b"Traceback" not in told
    speech = omni.Audio(tmp_path / "out.wav")
    assert 10 <= speech.duration < 900 and speech.samples.any()
    assert sorted(os.listdir(tmp_path)) == ["long.wav", "out.wav"]


@each_signal
@pytest.mark.parametrize("command", [["duplex", "example:question"], ["chat"]], ids=str)
def test_the_reply_under_way_is_kept(run, command, number):
    assert run(lambda: signal.raise_signal(number), *command) == 128 + number
    assert omni.Audio("out.wav").duration == 3


def test_chat_by_turns_keeps_its_speech_when_stdout_closes(run):
    def close():
        raise BrokenPipeError

    assert run(close, "chat") == 141
    assert omni.Audio("out.wav").duration == 3


def test_a_stopped_call_still_gives_its_json(run, capsys):
    run(lambda: signal.raise_signal(signal.SIGTERM), "duplex", "example:question", "--json")
    output, errors = capsys.readouterr()
    result = json.loads(output)
    assert (result["outcome"], result["text"], result["speech_seconds"]) == ("stopped", "HiHi", 3)
    assert errors == "omni-cpp: stopped by SIGTERM\n"


@each_signal
@pytest.mark.parametrize("is_second", [False, True])
def test_a_signal_does_not_cut_the_saving_short(run, monkeypatch, number, is_second):
    def write_audio(*arguments):
        signal.raise_signal(number)
        omni.media.write_audio(*arguments)

    monkeypatch.setattr(speech_file, "write_audio", write_audio)
    act = (lambda: signal.raise_signal(number)) if is_second else lambda: None
    assert run(act, "duplex", "example:question", "--tail", "0") == 128 + number
    assert omni.Audio("out.wav").duration == (3 if is_second else 12)


def test_a_call_that_is_stopped_before_it_starts_leaves_an_older_file(run, tmp_path, monkeypatch):
    (tmp_path / "out.wav").write_bytes(b"older")
    monkeypatch.setattr(omni.Session, "prefill", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run(None, "duplex", "example:question") == 143
    assert (tmp_path / "out.wav").read_bytes() == b"older"


def test_nohup_is_obeyed_and_handlers_are_put_back(run):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before = list(map(signal.getsignal, SIGNALS))
    assert run(lambda: signal.raise_signal(signal.SIGHUP), "chat") == 0
    assert list(map(signal.getsignal, SIGNALS)) == before


def test_a_repeated_signal_lets_the_cleaning_up_finish():
    cleaned = []
    with pytest.raises(signals.Terminated), signals.as_exceptions():
        try:
            signal.raise_signal(signal.SIGHUP)
        finally:
            signal.raise_signal(signal.SIGHUP)
            cleaned.append(True)
    assert cleaned


def test_a_write_that_hangs_can_still_be_stopped(monkeypatch):
    went_on = []
    with pytest.raises(KeyboardInterrupt), signals.deferred():
        signal.raise_signal(signal.SIGINT)
        went_on.append(1)
        monkeypatch.setattr(signals, "GRACE_SECONDS", -1)
        signal.raise_signal(signal.SIGINT)
        went_on.append(2)
    assert went_on == [1]
