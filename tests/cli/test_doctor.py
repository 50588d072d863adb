"""`omni-cpp doctor` and its self-test."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import omni_cpp as omni
from omni_cpp import self_test
from omni_cpp.cli import doctor, main


@pytest.fixture(autouse=True)
def one_microphone(monkeypatch):
    devices = [omni.SoundDevice(0, "Mic", 1, 0, 48000, True, False)]
    monkeypatch.setattr(doctor, "sound_devices", lambda: devices)


def test_without_a_model_it_reports_and_fetches_nothing(capsys, monkeypatch):
    monkeypatch.setattr(doctor.hub, "download", None)
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    headings = [line for line in report.splitlines() if not line.startswith(" ")]
    assert headings == ["build:", "cpu:", "memory:", "gpu:", "audio:", "model:", "result:"]
    for fact in (f"numpy {np.__version__}", "scalar", "Mic (default microphone; 48000 Hz)", "-m"):
        assert fact in report
    assert "a-secret" not in report


def test_synthetic_weights_cannot_pass(capsys):
    assert main(["doctor", "-m", "synthetic:tiny", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    outcomes = {each["name"]: each["passed"] for each in report["self_test"]}
    assert outcomes == {"question": False, "colour": False, "speech": False}
    voice, video = report["speed"]["voice"], report["speed"]["video"]
    assert 0 < voice["listening_seconds"] < voice["speaking_seconds"] < video["speaking_seconds"]
    assert "cannot pass on synthetic weights" in report["result"]["self_test"]


def test_a_model_that_answers_wrongly_fails(tiny_folder, capsys, monkeypatch):
    monkeypatch.setattr(self_test, "SENTENCE", "Yes.")
    assert main(["doctor", "-m", str(tiny_folder), "--device", "cpu"]) == 1
    assert "failed (question, colour, speech)" in capsys.readouterr().err


def test_a_damaged_model_is_reported_without_the_users_name(
    tiny_folder, tmp_path, capsys, monkeypatch
):
    folder = shutil.copytree(tiny_folder, tmp_path / "ada/model")
    (folder / "token2wav-gguf/encoder.gguf").write_bytes(b"GGUF")
    monkeypatch.setenv("HOME", str(tmp_path / "ada"))
    assert main(["doctor", "-m", str(folder), "--device", "cpu"]) == 1
    report, errors = capsys.readouterr()
    assert "token2wav-gguf/encoder.gguf: 4 bytes" in report
    assert "~/model/token2wav-gguf/encoder.gguf" in errors
    assert "/ada" not in report + errors


class Able:
    """Stands for a trained model that may have one faculty broken."""

    def __init__(self, broken):
        self.broken = broken

    def say(self, text, seed):
        return SimpleNamespace(audio=np.float32([self.broken != "speech"] * 24000))

    def chat(self, parts, **_):
        if isinstance(parts[0], omni.Image):
            is_blue = parts[0].pixels[224, 224, 2] > 0 or self.broken == "sight"
            text = "Blue." if is_blue else "It is green"
        elif isinstance(parts[-1], omni.Audio):
            text = "the yellow boats sailing past an old stone bridge"
            text = "The boat is a bridge." if self.broken == "hearing" else text
        else:
            text = "Comparison" if self.broken == "text" else "It is **Paris**."
        return SimpleNamespace(text=text)


@pytest.mark.parametrize(
    ("broken", "failed"),
    [
        (None, []),
        ("text", ["question"]),
        ("sight", ["colour"]),
        ("speech", ["speech"]),
        ("hearing", ["speech"]),
    ],
)
def test_each_task_tells_right_from_wrong(broken, failed):
    assert [each.name for each in self_test.run(Able(broken)) if not each.passed] == failed


@pytest.mark.trained
def test_a_trained_text_model_passes(capsys):
    assert main(["doctor", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json"]) == 0
    (outcome,) = json.loads(capsys.readouterr().out)["self_test"]
    assert outcome["passed"] and "Paris" in outcome["answer"]
