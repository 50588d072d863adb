"""The TTS decoder and Token2Wav against the makers' PyTorch code."""

import kit
import numpy as np
import pytest
from probing import assert_speech, golden_voice, linked_copy, noise, tapped
from prompt_caches import write_prompt_cache

import omni_cpp as omni
from omni_cpp._native import probe, runtime
from omni_cpp.options import sampling_options

SPEECH_ATTENTIONS = next(o.choices for o in sampling_options() if o.name == "speech_attention")

END = 6561
TOKEN2WAV_TAPS = {
    "encoder": "flow.encoder",
    "mel": "flow.mel",
    "f0": "vocoder.f0",
    "source": "vocoder.source",
}


@pytest.fixture
def cases(profile):
    return kit.golden("speech", profile)["cases"]


def check_token2wav(name, seen, wave, profile):
    stored = kit.golden("speech", profile)["arrays"]
    for array, tap in TOKEN2WAV_TAPS.items():
        if f"{name}.{array}" in stored:
            got = np.concatenate(seen[tap])
            got = {"f0": np.abs(got.ravel()), "source": got.ravel()}.get(array, got)
            assert_speech(f"{name}.{array}", got, profile)
    assert_speech(f"{name}.wave", wave, profile)


def test_dit(model, profile, cases):
    frames = cases["dit"]["frames"]
    x, mu, condition = (noise(f"dit.{name}", frames, 80) for name in ("x", "mu", "cond"))
    speaker = np.tile(noise("dit.speaker", 80), (frames, 1))
    both = np.repeat(np.hstack([x, mu, speaker, condition]), 2, axis=0)
    velocity = probe.dit_velocity(model._native, both, cases["dit"]["t"])
    assert_speech("dit.velocity", velocity[::2], profile)


def test_hift(model, profile, cases):
    case = cases["hift"]
    source = kit.golden_arrays("speech", profile)["hift.source"]
    with tapped(model, "vocoder.f0", replace={"vocoder.source": source}) as seen:
        wave = probe.vocode_mel(model._native, noise(case["mel"], case["frames"], 80), case["seed"])
    assert_speech("hift.f0", np.abs(seen["vocoder.f0"][0].ravel()), profile)
    assert_speech("hift.source", seen["vocoder.source"][0].ravel(), profile)
    assert_speech("hift.decoded", wave, profile)


def test_whole_utterance(model, profile, cases):
    case = cases["offline"]
    with tapped(model, *TOKEN2WAV_TAPS.values()) as seen:
        wave = model.vocode(case["tokens"], golden_voice(case["voice"], profile), case["seed"])
    check_token2wav("offline", seen, wave, profile)


@pytest.mark.parametrize("name", ["stream", "ragged", "single"])
def test_windows(model, profile, cases, name):
    case = cases[name]
    prompt = golden_voice(case["voice"], profile)._prompt()
    with tapped(model, *TOKEN2WAV_TAPS.values()) as seen:
        wave = probe.vocode_windows(
            model._native, case["tokens"], case["windows"], prompt, case["seed"], case["flow_steps"]
        )
    check_token2wav(name, seen, wave, profile)


def test_prompt_cache(model, profile, cases, folder_of, load, tmp_path):
    case, folder = cases["stream"], linked_copy(folder_of(profile), tmp_path / "model")
    voice = golden_voice(case["voice"], profile)
    write_prompt_cache(folder / "token2wav-gguf/prompt_cache.gguf", model, voice, 5)
    cached = load(folder, precision="exact", decoder=False, vision=False, audio=False)
    with tapped(cached, *TOKEN2WAV_TAPS.values()) as seen:
        wave = cached.vocode(case["tokens"], seed=case["seed"])
    check_token2wav("stream", seen, wave, profile)
    with pytest.raises(omni.Error, match=r"flow_steps is 10.*made for 5"):
        cached.vocode(case["tokens"], flow_steps=10)


def speak(model, profile, name, mode, **sampling):
    """Runs a case's groups, checks its draws and their logits, and returns each group's events."""
    golden = kit.golden("speech", profile)
    case = golden["cases"][name]
    width = kit.golden("perception", profile)["arrays"]["llm.hidden"]["shape"][1]
    prompt = golden_voice(case["voice"], profile)._prompt() if "voice" in case else None
    settings = omni.Sampling(
        flow_steps=case.get("flow_steps", 1), finish_speech=False, **sampling
    )._native()
    speaker = probe.SpeechPipeline(model._native, prompt, settings, case.get("seed", 0))
    events, made = [], []
    with tapped(model, "tts.logits", "tts.condition", *TOKEN2WAV_TAPS.values()) as seen:
        for group in case["groups"]:
            hidden = noise(group["hidden"], len(group["ids"]), width)
            events.append(
                speaker.say(getattr(runtime.Mode, mode), group["ids"], hidden, group["last"])
            )
            # A duplex call's 26th draw is dropped, so it is never computed.
            made += [mode != "duplex" or index < 25 for index in range(len(group["draws"]))]

    draws = np.concatenate([group["draws"] for group in case["groups"]])[made]
    spoken = [token for each in events for event in each for token in event.tokens]
    assert spoken == draws[draws != END].tolist()
    logits = np.concatenate(seen["tts.logits"]).astype(np.float64)
    drawn = logits[np.arange(len(draws)), draws]
    got = np.column_stack(
        [logits[:, golden["logit_columns"]], drawn, np.log(np.exp(logits).sum(1))]
    )
    want = kit.golden_arrays("speech", profile)[f"{name}.logits"].reshape(-1, 10)[made]
    assert np.abs(got - want).max() <= golden["arrays"][f"{name}.logits"]["tolerance"]
    if "windows" in case:
        sizes = [len(mel) // 2 for mel in seen["flow.mel"]]
        assert len(sizes) == len(case["windows"])
        assert all(want - got in (0, 3) for got, want in zip(sizes, case["windows"], strict=True))
    return events, seen


def joined(events):
    return np.concatenate([event.samples for event in events])


def test_chat(model, profile):
    (events,), seen = speak(model, profile, "chat", "chat", speech_temperature=0)
    assert_speech("chat.condition", seen["tts.condition"][0], profile)
    assert_speech("chat.first.logits", seen["tts.logits"][0][0], profile)
    check_token2wav("chat", seen, joined(events), profile)


def test_duplex(model, profile, cases):
    events, seen = speak(model, profile, "duplex", "duplex", speech_temperature=0)
    units = [joined(each) for each in events]
    assert list(map(len, units)) == [group["samples"] for group in cases["duplex"]["groups"]]
    check_token2wav("duplex", seen, np.concatenate(units), profile)


def test_duplex_sampled(model, profile):
    speak(model, profile, "duplex_sampled", "duplex")


@pytest.mark.parametrize("name", SPEECH_ATTENTIONS)
def test_attention_types(model, profile, name):
    speak(model, profile, name, "streaming", speech_temperature=0, speech_attention=name)


def test_sampler(tiny):
    case = kit.golden("speech")["cases"]["sampler"]
    for row in case["rows"]:
        recipe, mode, draw = case["logits"][row["logits"]], row["mode"], row["draw"]
        logits = recipe["scale"] * noise("sampler.logits", END + 1) + recipe["shift"]
        logits[list(map(int, recipe["set"]))] = list(recipe["set"].values())
        calls = case["draws"][mode]
        starts = np.cumsum([0, *map(len, calls)])
        call = np.searchsorted(starts, draw, side="right") - 1
        earlier = np.concatenate(calls)[0 if mode == "half_duplex" else starts[call] : draw]
        barred = {"chat": draw < 50, "half_duplex": False, "duplex": 0 < call < len(calls) - 1}[
            mode
        ]

        left, token = probe.speech_draw(
            tiny._native,
            logits,
            earlier[earlier != END],
            mode != "duplex",
            barred,
            draw,
            case["seed"],
        )
        assert (token, np.isfinite(left).sum()) == (row["sampled"], row["kept"])
        weights = np.exp(np.float64(left) - left.max())
        assert weights[row["ids"]] / weights.sum() == pytest.approx(row["probabilities"], rel=1e-3)
