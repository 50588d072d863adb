"""The advice on speed, as a function of given times."""

import json
import random
from dataclasses import replace

import pytest
from probing import golden_voice

import omni_cpp as omni
from omni_cpp.cli import main
from omni_cpp.live import pace
from omni_cpp.live.pace import Pace, judge

# A spoken second takes 1 s here, and 3 s with a frame.
TWO_CORES = Pace(
    listening=0.2, view=2, decoding=0.35, tts=0.1, flow=0.3, vocoder=0.05, threads=2, cores=2
)
NO_CAMERA = "no --camera or --screen"


def advice(**changes):
    return {each.settings: each.seconds for each in judge(replace(TWO_CORES, **changes)).remedies}


def test_a_quick_machine_gets_no_advice():
    verdict = judge(replace(TWO_CORES, decoding=0.1, view=0.1, views=1))
    assert str(verdict) == (
        "A video call keeps up: a second takes 0.30 s to listen and 0.85 s to speak."
    )


def test_a_call_with_no_room_to_spare_keeps_up_and_gets_advice():
    verdict = judge(replace(TWO_CORES, decoding=0.3))
    assert verdict.keeps_up and "only just keeps up" in str(verdict)
    assert "With --flow-steps 4, it would take about 0.89 s." in str(verdict)


def test_the_mildest_remedy_comes_first():
    assert not judge(replace(TWO_CORES, listening=0.21)).keeps_up
    assert list(advice().items()) == [
        (("--flow-steps 3",), 0.88),
        (("--mode streaming",), 0.8),
        (("--no-speak",), 0.55),
    ]


def test_settings_are_combined_where_one_is_not_enough():
    assert list(advice(views=1).items()) == [
        (("--flow-steps 3", NO_CAMERA), 0.88),
        (("--mode streaming",), 0.8),
        ((NO_CAMERA, "--no-speak"), 0.55),
    ]


def test_idle_cores_speed_up_all_but_what_waits_for_memory():
    assert advice(cores=8)["--threads 8",] == pytest.approx(0.45 + 0.55 / 4, abs=1e-3)
    assert not any("--threads" in str(settings) for settings in advice(threads=None, cores=8))


def test_slices_are_given_up_before_the_picture_is():
    assert next(iter(advice(views=5, view=0.1, decoding=0.1))) == ("--max-slices 1",)


def test_the_published_voice_cannot_take_other_steps():
    assert ("--flow-steps 3 (which needs a --voice)",) in advice(has_fixed_steps=True)


def test_a_machine_that_cannot_even_listen_is_told_so():
    told = str(judge(replace(TWO_CORES, listening=1.5, exact_flags=("--precision",))))
    for fact in ("falls behind", "No setting", "about 0.80 s", "--precision fast", "--device cuda"):
        assert fact in told
    assert "cuda" not in str(judge(replace(TWO_CORES, listening=1.5, threads=None)))


def test_every_remedy_is_enough_has_nothing_to_spare_and_names_flags_of_talk(capsys):
    with pytest.raises(SystemExit):
        main(["talk", "--help"])
    flags, draw, named = capsys.readouterr().out.split(), random.Random(0), set()
    for _ in range(200):
        stages = ("listening", "view", "decoding", "tts", "flow", "vocoder")
        times = {stage: draw.uniform(0, 0.4) for stage in stages}
        found = advice(**times, views=draw.choice([0, 1, 5]), cores=draw.choice([2, 4]))
        assert all(seconds <= pace.COMFORTABLE_SECONDS for seconds in found.values())
        assert not any(set(one) < set(other) for one in found for other in found)
        named |= {word for each in found for word in " ".join(each).split() if word[0] == "-"}
    assert len(named) == 7 and named <= set(flags)


def test_the_measurement_follows_the_calls_settings(tiny_folder):
    model = omni.Model.load(tiny_folder, device="cpu", threads=1, speech_precision="exact")
    options = {"voice": golden_voice("short"), "sampling": omni.Sampling(flow_steps=2)}
    got = pace.measure(model, sees=True, max_slices=4, **options)
    assert min(got.listening, got.view, got.decoding, got.tts, got.flow, got.vocoder) > 0
    assert (got.views, got.flow_steps, got.threads) == (5, 2, 1)
    assert got.exact_flags == ("--speech-precision",)
    got = pace.measure(model, sees=False, speak=False)
    assert got.views == got.view == got.tts == got.flow == got.vocoder == 0


@pytest.mark.parametrize(
    ("flags", "measures"),
    [([], True), (["--no-speak"], True), (["--no-speed-check"], False)],
)
def test_talk_gives_its_verdict_before_the_call(card, tiny, monkeypatch, capsys, flags, measures):
    def measure(model, sees, speak, **_):
        assert not card.streams and not sees and speak == ("--no-speak" not in flags)
        return replace(TWO_CORES, listening=0.21)

    def run(call, model, on_start, **options):
        hold(call, model, **options, on_start=lambda: (on_start(), call.hang_up()))

    hold = omni.Call.run
    monkeypatch.setattr(omni.Call, "run", run)
    monkeypatch.setattr(pace, "measure", measure)
    monkeypatch.setattr(omni.Model, "load", lambda *_, **__: tiny)
    assert main(["talk", "--headphones", "--json", *flags]) == 0
    output, errors = capsys.readouterr()
    assert ("A voice call falls behind" in errors) == ("--flow-steps 3" in errors) == measures
    speed = json.loads(output)["speed"]
    assert speed["speaking_seconds"] == 1.01 if measures else speed is None


def test_doctor_judges_both_kinds_of_call(monkeypatch, capsys):
    monkeypatch.setattr(pace, "measure", lambda *_, **__: replace(TWO_CORES, decoding=0.1, views=1))
    monkeypatch.setattr("omni_cpp.self_test.run", lambda *_, **__: [])
    assert main(["doctor", "-m", "synthetic:tiny", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert "speed:\n  A voice call keeps up" in report
    assert f"to speak.\n    With {NO_CAMERA}, it would take about 0.75 s." in report
