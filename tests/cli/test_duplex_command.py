"""`omni-cpp duplex`: how long it waits for an answer, and what it says when there is none."""

import json
import re

import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp.cli import duplex, main
from omni_cpp.media import write_audio

SOUND = omni.Speech(np.full(24000, 0.25, np.float32), [])
# A character for each second: the model listens, speaks, or speaks and ends its turn.
UNITS = {
    ".": [omni.Listen()],
    "s": [omni.Text("Hi ", []), SOUND],
    "e": [omni.Text("you.", []), SOUND, omni.TurnEnd("end")],
    "l": [omni.Text("and", []), SOUND, omni.TurnEnd("limit")],
    "f": [omni.Listen(), omni.Forgot(700)],
    "0": [omni.TurnEnd("end")],
    "m": [omni.Text("Hm.", []), omni.TurnEnd("end")],
}


@pytest.fixture
def call(tiny, tmp_path, monkeypatch, capsys):
    """Runs the command on `sounds` ("x" for a loud second), with a model that follows `script`."""
    monkeypatch.setattr(omni.Model, "load", lambda *_, **__: tiny)
    monkeypatch.setattr(omni.Session, "prefill", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def call(sounds, script, *flags):
        units = iter(script + "." * 100)
        monkeypatch.setattr(omni.Session, "generate", lambda _, **__: UNITS[next(units)])
        levels = np.repeat([0.1 * (each == "x") for each in sounds], 16000)
        write_audio("input.wav", levels * np.sin(np.arange(len(levels))), 16000)
        assert main(["duplex", "input.wav", *map(str, flags)]) == 0
        output, errors = capsys.readouterr()
        return json.loads(output) if "--json" in flags else output, errors

    return call


@pytest.mark.parametrize(
    ("sounds", "script", "flags", "length"),
    [
        ("xxxx", "......sse", [], 9),  # the answer starts after the file
        ("xxxx", "...sse", [], 6),  # the file ends in the middle of it
        ("xxxx", "...e..se", [], 8),  # a word while the user speaks is not yet the answer
        ("xxxx....", "....se", [], 8),  # the file itself leaves time for it
        ("xxxx", "....ss.", [], 7),  # a turn can also end in listening
        ("xxxx", "." * 13 + "s" * 40 + "e", [], 54),
        ("xxxx", "." * 20 + "se", ["--tail", 20], 22),
    ],
)
def test_the_call_lasts_until_the_model_has_had_its_turn(call, sounds, script, flags, length):
    result, errors = call(sounds, script, "--speak", "out.wav", "--json", *flags)
    assert (result["outcome"], result["notice"], errors) == ("spoke", None, "")
    assert (result["input_seconds"], len(result["units"])) == (len(sounds), length)
    assert result["tail_seconds"] == length - len(sounds)
    assert result["speech_seconds"] == len(script.replace(".", ""))
    heard = omni.Audio("out.wav").samples[8000::16000] > 0.2
    assert heard.tolist() == [each != "." for each in script.ljust(length, ".")]


@pytest.mark.parametrize(
    ("sounds", "script", "flags", "length", "outcome", "cause"),
    [
        ("xxxx", "", [], 14, "listened", "no speech was made: the model chose to listen"),
        ("xxxx", "", ["--tail", 0], 4, "listened", "--tail 20"),
        ("....", "", [], 14, "silent_input", "no speech was made: the input is silent"),
        ("xx", "", ["--tail", 1], 3, "too_short", "first 3 s, in which the model must listen"),
        ("x", "", ["--force-listen-count", 20], 11, "too_short", "first 20 s"),
        ("xxxx", "....0", [], 5, "empty_turn", "a turn without words"),
        ("xxxx", "....m", [], 5, "empty_turn", "gave no sound"),
        ("xxxx", "...." + "s" * 70, [], 64, "cut", "middle of its turn; give it time with --tail"),
        ("xxxx", "....sssss", ["--tail", 2], 6, "cut", "middle of its turn"),
        ("xxxx", "....sl", [], 6, "cut", "cut at a limit at 0:05"),
    ],
)
def test_a_call_without_a_whole_answer_says_why(
    call, sounds, script, flags, length, outcome, cause
):
    result, errors = call(sounds, script, "--speak", "out.wav", "--json", *flags)
    assert (len(result["units"]), result["outcome"]) == (length, outcome)
    assert cause in result["notice"]
    assert errors == f"omni-cpp: {result['notice']}\n"
    assert call(sounds, script, "--speak", "out.wav", *flags)[1].endswith(errors)


def test_without_speak_it_says_how_to_hear_the_answer(call):
    output, errors = call("xxxx", "....se")
    assert output == "[0:04] Hi \n[0:05] you.\n"
    assert re.fullmatch(r"4 s of input and 2 s of silence on .*\n.*add --speak.*\n", errors)
    result, _ = call("xxxx", "....se", "--json")
    assert result["outcome"] == "text_only" and "--speak" in result["notice"]


def test_it_says_what_the_model_forgot(call):
    _, errors = call("xxxx", "..ffe")
    assert "from 0:02 on, the model forgot the call's oldest 1,400 tokens" in errors
    result, _ = call("xxxx", "..ffe", "--json")
    assert [unit["forgot"] for unit in result["units"]] == [0, 0, 700, 700, 0]
    assert result["forgotten_tokens"] == 1400


def test_the_forced_opening_is_the_runtimes(tiny_folder, capsys):
    command = ["duplex", "-m", str(tiny_folder), "example:question", "--tail", "0", "--json"]
    assert main([*command, "--seed", "1", "--device", "cpu"]) == 0
    listens = [unit["listen"] for unit in json.loads(capsys.readouterr().out)["units"]]
    assert listens.index(False) == duplex.FORCED_UNITS


def test_speech_has_the_format_of_its_name_and_is_private(call, tmp_path):
    call("x", ".e", "--speak", "out.flac")
    assert (tmp_path / "out.flac").read_bytes()[:4] == b"fLaC"
    assert (tmp_path / "out.flac").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["example:question", "--speak", "out.txt"], "cannot write sound as .txt"),
        (["example:question", "--speak", str(omni.example("question"))], "also an input"),
        (["example:question", "--tail", "-1"], "0 or more"),
        (["example:../cli/duplex.py"], "choose from question"),
    ],
)
def test_bad_flags_are_reported_before_the_model(capsys, arguments, cause):
    assert main(["duplex", "-m", "/no/model", *arguments]) == 1
    assert cause in capsys.readouterr().err
