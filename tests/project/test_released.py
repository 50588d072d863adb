"""What 0.1.0 documented still exists, and what it saved still opens."""

import argparse
import dataclasses
import inspect
import pkgutil
import re
import tarfile
from pathlib import Path

import kit
import numpy as np
import pytest
from c_header import RELEASED_HEADER, declarations, read_header
from saved.make_converted import answers
from serving import encode, jpeg, part, speech, user

import omni_cpp as omni
from omni_cpp import gpu, presets
from omni_cpp.cli import make_parser

NAMES = Path(__file__).parents[1] / "data/released-names.txt"
SAVED = Path(__file__).parents[1] / "saved"
HEADER = Path(__file__).parents[2] / "csrc/capi/include/omni.h"
VOICE = encode((kit.MEDIA / "voice.wav").read_bytes())


def released(kind):
    lines = (line.split(" ", 1) for line in NAMES.read_text().splitlines())
    found = [rest for each, rest in lines if each == kind]
    assert found
    return found


@pytest.mark.parametrize("entry", [each for each in released("python") if "(" in each])
def test_calls_take_the_same_arguments(entry):
    name, _, arguments = entry.partition("(")
    then = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters
    now = dict(inspect.signature(pkgutil.resolve_name(f"omni_cpp:{name}")).parameters)
    now.pop("self", None)
    for index, old in enumerate(then.values()):
        assert now[old.name].kind <= old.kind
        assert old.kind >= old.KEYWORD_ONLY or list(now).index(old.name) == index
        assert old.default is old.empty or now[old.name].default is not old.empty
    assert all(new.default is not new.empty for name, new in now.items() if name not in then)


def test_names_and_fields():
    for name in released("python"):
        if "(" not in name:
            pkgutil.resolve_name(f"omni_cpp.{name}")
    for name, *then in map(str.split, released("fields")):
        assert [each.name for each in dataclasses.fields(getattr(omni, name))][: len(then)] == then


def test_members_of_results(tiny_folder):
    plan = omni.plan(kit.MEDIA / "clip.mp4")
    results = [
        omni.Image(kit.MEDIA / "small.png"),
        omni.Audio(kit.MEDIA / "voice.wav"),
        omni.Video(kit.MEDIA / "clip.mp4"),
        omni.Voice([1], np.zeros((2, 80)), np.ones(192)),
        plan.inputs[0],
        plan.timeline[0],
        plan.memory,
        gpu.check(),
        gpu.plan_memory(tiny_folder),
    ]
    for result, (name, *members) in zip(results, map(str.split, released("members")), strict=True):
        assert [member for member in members if not hasattr(result, member)] == [], name


def test_errors_and_presets():
    for kind in (omni.ModelError, omni.MediaError, omni.DeviceError, omni.ContextFull):
        assert issubclass(kind, omni.Error)
    clip = omni.Audio(kit.MEDIA / "voice.wav")
    for function, *names in map(str.split, released("preset")):
        voice = [clip] if function == "system_parts" else []
        for name in names:
            assert all(getattr(presets, function)(name, each, *voice) for each in ("en", "zh"))


def test_options_and_keys_of_a_plan():
    options = {"mode": "duplex", "system": "Be brief.", "speak": True, "fps": 1}
    options |= {"stack_frames": 2, "max_slices": 1, "context": 4096, "precision": "fast"}
    plan = omni.plan(duration=60, size=(640, 480), fit=2000, voice=None, cache="auto", **options)
    keys = {f"{kind}_tokens" for kind in ("video", "image", "audio", "media", "total")}
    assert keys | {"inputs", "timeline", "memory", "slides_after", "fit"} <= set(plan.to_dict())
    assert omni.plan(size=(64, 48), prompt="Hi").image_tokens == 64
    assert "grid_thw" in omni.plan(target="qwen3-omni", duration=9, size=(640, 480)).to_dict()


@pytest.mark.parametrize("line", released("line"))
def test_command_lines_still_parse(line):
    make_parser().parse_args(line.split())


def test_commands_and_flags():
    actions = make_parser()._actions
    (commands,) = (each for each in actions if isinstance(each, argparse._SubParsersAction))
    for name, *flags in map(str.split, released("command")):
        assert set(flags) <= set(commands.choices[name]._option_string_actions), name


def test_c_functions_keep_their_prototypes():
    def prototypes(header):
        found = re.findall(r"([\w\s*]+\bomni_\w+\([^)]*\));", declarations(header))
        return {re.sub(r"\s|(?<=[\s*])\w+(?=[,)])", "", each) for each in found}  # types alone

    then = prototypes(RELEASED_HEADER)
    assert len(then) == 35
    assert then <= prototypes(HEADER)


def test_c_constants_and_structs_keep_their_values_and_layout():
    then, now = read_header(RELEASED_HEADER), read_header(HEADER)
    for name in re.findall(r"(OMNI_\w+) =", RELEASED_HEADER.read_text()):
        assert getattr(now.dlopen(None), name) == getattr(then.dlopen(None), name), name
    for name in re.findall(r"typedef struct (\w+) {", RELEASED_HEADER.read_text()):
        old, new = (
            [(member, field.offset, field.type.cname) for member, field in ffi.typeof(name).fields]
            for ffi in (then, now)
        )
        assert new[: len(old)] == old
        # A new field inside the old padding would be within the `size` that an old program gives.
        assert all(offset >= then.sizeof(name) for _, offset, _ in new[len(old) :]), name


def test_routes(server):
    for method, path in map(str.split, released("route")):
        assert server.request(method, path).status_code == (200 if method == "GET" else 400), path
    for path in released("socket"):
        with server.socket(path):  # a route that is gone refuses the handshake
            pass


def test_a_gateway_closes_a_conversation(server):
    with server.socket("/backend") as socket:
        socket.begin({"mode": "turn_based"})
        assert server.request("POST", f"/sessions/{socket.id}/close").status_code == 200
        socket.expect("session.closed")


def test_metrics(server):
    """A counter's samples end in `_total`, and its declaration does too."""
    declared = re.findall(r"# TYPE omni_(\w+?)(?:_total)? ", server.request("GET", "/metrics").text)
    assert {name for line in released("metric") for name in line.split()} <= set(declared)


def test_fields_of_openais_routes(server):
    """The server refuses a field that it does not know, so it is enough that it takes these."""
    media = [("image", "small.png"), ("audio", "voice.wav"), ("video", "clip.mp4")]
    parts = [part(*each) for each in media]
    parts[0]["image_url"]["detail"] = "low"
    parts.append({"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{VOICE}"}})
    chat = {
        "model": "any", "messages": [user("Hi", *parts)], "max_tokens": 1, "min_tokens": 1,
        "max_completion_tokens": 1, "temperature": 1, "top_p": 0.5, "top_k": 5, "stop": ["!!"],
        "repetition_penalty": 1.1, "seed": 1, "reasoning_effort": "low", "stream": True,
        "stream_options": {"include_usage": True}, "modalities": ["text", "audio"],
        "audio": {"voice": "alloy", "format": "pcm16"},
        "chat_template_kwargs": {"enable_thinking": True},
    }  # fmt: skip
    assert '"cached_tokens"' in server.request("POST", "/v1/chat/completions", json=chat).text
    words = {"model": "any", "input": "Hi", "voice": "ada", "instructions": "Softly.", "seed": 1}
    words |= {"speed": 1.5, "response_format": "flac"}
    assert server.request("POST", "/v1/audio/speech", json=words).content[:4] == b"fLaC"
    form = {"model": "any", "language": "en", "prompt": "Ada", "temperature": 0, "stream": False}
    form |= {"response_format": "json"}
    files = {"file": (kit.MEDIA / "voice.wav").read_bytes()}
    response = server.request("POST", "/v1/audio/transcriptions", data=form, files=files)
    assert "text" in response.json()


@pytest.mark.parametrize("mode", ["video", "chat"])
def test_fields_of_the_realtime_api(server, mode):
    """The server lists a field that it does not know in `ignored_fields`."""
    config = {
        "generate_audio": False, "decode_mode": "sampling", "temperature": 1, "top_k": 5,
        "top_p": 0.5, "force_listen_count": 1, "max_new_speak_tokens_per_chunk": 4, "seed": 1,
        "text_repetition_penalty": 1.1, "text_repetition_window_size": 9, "length_penalty": 1.2,
        "listen_prob_scale": 0.5, "listen_top_k": 2, "tts_temperature": 1, "sample_rate": 16000,
        "vision_hd": True,
    }  # fmt: skip
    clip = encode(speech(2) + speech(3))
    voices = {"video": {"ref_audio_base64": clip, "tts_ref_audio_base64": clip}}
    payload = {"system_prompt": "Be brief.", "max_slice_nums": 1, "config": config}
    payload["voice"] = voices.get(mode, {"name": "ada"})
    inputs = {
        "video": {
            "audio": encode(speech(0)), "video_frames": [encode(jpeg())], "force_listen": True,
            "max_slice_nums": 1, "input_id": 1,
        },
        "chat": {
            "messages": [user("Hi")], "streaming": False, "generation": {"max_new_tokens": 1},
            "image": {"max_slice_nums": 1}, "tts": {"enabled": False}, "use_tts_template": True,
            "omni_mode": True, "enable_thinking": False, "input_id": 1,
        },
    }  # fmt: skip
    with server.socket(f"/v1/realtime?mode={mode}") as socket:
        socket.expect("session.queue_done")
        created = socket.begin(payload)
        socket.send("input.append", input=inputs[mode])
        answer = socket.expect("response.done" if mode == "chat" else "response.output.delta")
        assert not created.get("ignored_fields") and not answer.get("ignored_fields")
        socket.send("session.close")
        assert "usage" in socket.expect("session.closed")


def test_a_converted_model_gives_the_answers_that_it_gave(load, tmp_path):
    with tarfile.open(SAVED / "converted-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    got, want = answers(load(tmp_path, precision="exact")), np.load(SAVED / "converted-1.npz")
    assert set(got) == set(want)
    for name in ("text_tokens", "speech_tokens"):
        assert got[name].tolist() == want[name].tolist() != []
    # CPUs sum float32 in different orders. The vocoder integrates pitch into a phase, so there
    # those roundings add up along the sound.
    for name, bound in {"image": 2e-5, "audio": 2e-5, "logits": 2e-5, "samples": 2e-3}.items():
        assert kit.relative_error(got[name], want[name]) <= bound, name


def say(model, session, text, speak=False):
    return list(session.generate(force_tokens=model.tokenize(text, True).tolist(), speak=speak))


def conversation(model, mode):
    """With a picture, notes and a voice. In streaming, the basic window has also slid."""
    clip = omni.Audio(kit.samples("talk.wav")[:2000])
    session = model.session(
        mode,
        system="",
        speak=True,
        voice=omni.Voice([1, 2], np.zeros((4, 80)), np.ones(192), clip),
        sampling=omni.Sampling(flow_steps=1, top_k=3),
        window=omni.Window("basic", high=220, low=200) if mode == "streaming" else None,
        context=400,
        seed=1,
    )
    session.remember("A note.")
    for _ in range(5 if mode == "streaming" else 1):
        session.prefill("1234567890" * 2)
        say(model, session, "<|speak|>1")
    session.prefill(omni.Image(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)), "What?")
    return session


@pytest.mark.parametrize("mode", ["chat", "streaming", "duplex"])
def test_saved_sessions_open_whole(tiny, mode):
    resumed = tiny.resume(SAVED / f"{mode}-1-whole.session")
    say(tiny, resumed, "<|speak|>2", speak=True)
    text = tiny.detokenize([key for key in resumed._native.keys if key >= 0])
    assert "A note." in text and "<|audio_start|>" in text and "What?" in text
    assert (resumed._native.keys < 0).sum() == 65  # the picture, and the voice's clip
    assert [line.text for line in resumed.transcript if line.role == "user"][-1] == "What?"
    if mode != "streaming":  # where 0.1.0 let the context grow past the window
        twin = conversation(tiny, mode)
        say(tiny, twin, "<|speak|>2", speak=True)
        assert kit.relative_error(resumed.logits, twin.logits) < 0.05
    for _ in range(30 if mode == "streaming" else 1):
        resumed.prefill("1234567890" * 2)
        say(tiny, resumed, "<|speak|>1")
    resumed.prefill("Speak.")
    events = resumed.generate(force_tokens=tiny.tokenize("<|speak|>12", True).tolist())
    assert next(event for event in events if isinstance(event, omni.Speech)).samples.size
