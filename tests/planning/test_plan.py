"""A plan equals what a real session uses, and for Qwen3-Omni what LLaMA-Factory prepares."""

import itertools
import json
import math
import random
import shutil
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import kit
import numpy as np
import pytest
from probing import golden_voice
from recordings import record, tone
from vocabularies import load as load_tokenizer

import omni_cpp as omni
from omni_cpp._native import runtime
from omni_cpp.cli import main
from omni_cpp.planning import extent, minicpm
from omni_cpp.planning.sizes import ModelSizes, read_sizes

CLIP = kit.MEDIA / "clip.mp4"
# What LLaMA-Factory 0.9.5 gave: the grid, the runs of each kind of token, and the whole length.
RECORDED = (Path(__file__).parents[1] / "data/llama-factory.jsonl").read_text().splitlines()


def media_rows(session):
    """Of pictures, and of sound."""
    keys = session._native.keys
    return [np.count_nonzero((keys < 0) & (keys % 2 == parity)) for parity in (1, 0)]


def draw_video(draw, **options):
    seconds, fps = draw.choice([0.3, 1, 2.5, 4.2]), draw.choice([2, 10])
    pictures = ("libx264", fps, range(math.ceil(seconds * fps)))
    sound = ("aac", 16000, [(0, tone(seconds + draw.choice([0, 0, -0.2, 1.5])))])
    tracks = draw.choice([(pictures, sound)] * 3 + [(pictures, None), (None, sound)])
    return omni.Video(record("mp4", pictures=tracks[0], sound=tracks[1]), **options)


def draw_part(draw):
    kind = draw.choice(["image", "image", "audio", "audio", "video"])
    if kind == "image":
        shape = draw.randint(1, 900), draw.randint(1, 1200)
        return omni.Image(np.zeros(shape, np.uint8), draw.choice([None, None, 2]))
    if kind == "audio":
        return omni.Audio(np.zeros(draw.choice([0, 1599, 1601, 20_000, 470_001]), np.float32))
    return draw_video(draw, fps=draw.choice([0.4, 1, 1.5]), stack_frames=draw.choice([1, 1, 3, 5]))


@pytest.mark.parametrize("seed", range(16))
def test_chat(model_of, tiny_folder, seed):
    draw = random.Random(seed)
    parts = [draw_part(draw) for _ in range(draw.randint(1, 3))]
    prompt = draw.choice([None, "What is this?", "\n你好 <|im_end|>"])
    options = {"system": draw.choice([None, " Be brief."]), "max_slices": draw.choice([None, 4])}
    options["speak"] = seed % 4 == 0
    clip = omni.Audio(tone(1.3))
    options["voice"] = golden_voice("short", audio=clip) if seed % 8 == 0 else None
    plan = omni.plan(*parts, model=tiny_folder, prompt=prompt, **options)
    with model_of("tiny", "fast").session(**options) as session:
        session.prefill(*parts, *filter(None, [prompt]))
        session.generate(max_tokens=1)
        assert plan.total_tokens == session.context_length
        voice_rows = 13 if options["voice"] else 0
        assert media_rows(session) == [
            plan.video_tokens + plan.image_tokens,
            plan.audio_tokens + voice_rows,
        ]
    assert sum(span.tokens for span in plan.timeline) == plan.media_tokens


def test_a_prompt_of_three_bytes_is_text():
    plans = [omni.plan(size=(640, 480), prompt=prompt) for prompt in ("Why", "What")]
    assert plans[0] == plans[1]


def test_a_long_video_is_thinned_out_as_in_chat(tiny, tiny_folder):
    sound = ("aac", 16000, [(0, tone(70.4))])
    video = omni.Video(record("mp4", pictures=("libx264", 5, range(352)), sound=sound))
    plan = omni.plan(video, model=tiny_folder)
    with pytest.raises(omni.ContextFull, match=f"has ({plan.total_tokens}|{plan.total_tokens:,}) "):
        tiny.chat(video, context=10)
    described = omni.plan(duration=70.4, size=(64, 48), model=tiny_folder)
    assert (described.total_tokens, described.inputs[0].frames) == (plan.total_tokens, 64)


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 1},
        {"stack_frames": 3},
        {"max_frames": 5, "stack_frames": 2},
        {"start": 3.3, "end": 12, "fps": 0.7},
        {"start": 60, "track": 0},
    ],
)
def test_the_options_of_a_long_video(tiny, tiny_folder, tmp_path, run, options):
    sound = ("pcm_s16le", 16000, [(0, tone(70.4))])
    path = tmp_path / "long.mov"
    record("mov", pictures=("libx264", 5, range(352)), sound=sound, path=path)
    video = omni.Video(path, **options)
    plan = omni.plan(video, model=tiny_folder, fit=600 if "start" in options else 2000)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run(path, *flags, "-m", tiny_folder, "--json")["total_tokens"] == plan.total_tokens
    with tiny.session(context=16384) as session:
        session.prefill(video)
        session.generate(max_tokens=1)
        assert plan.total_tokens == session.context_length
    assert omni.plan(video, model=tiny_folder, **plan.fit).total_tokens == plan.fit_tokens
    kinds = [span.kind == "audio" for span in omni.plan(video, mode="duplex").timeline]
    assert kinds == [isinstance(part, omni.Audio) for each in video.seconds() for part in each]


def test_a_long_video_that_fits_is_left_as_it_is():
    plan = omni.plan(duration=300, size=(640, 480), fit=8000)
    assert (plan.fit, plan.fit_tokens) == ({"max_slices": 1, "stack_frames": 1}, plan.total_tokens)


@pytest.mark.parametrize("seed", range(8))
def test_duplex_and_its_window(model_of, tiny_folder, seed):
    draw = random.Random(seed)
    video = draw_video(draw, fps=draw.choice([0.5, 1, 2]), stack_frames=draw.choice([1, 1, 4]))
    voice = golden_voice("short", audio=omni.Audio(tone(2))) if seed % 2 else None
    options = {"context": draw.randint(500, 700), "voice": voice, "speak": False}
    plan = omni.plan(video, mode="duplex", model=tiny_folder, **options)
    seconds, lengths = list(video.seconds()), []
    with model_of("tiny", "fast").session("duplex", **options) as call:
        lengths.append(call.context_length)
        for parts in itertools.cycle(seconds):
            before = call._native.keys
            if parts:
                call.prefill(*parts)
                list(call.generate(force_listen=True))
            if not np.array_equal(call._native.keys[: len(before)], before) or (
                parts and call.context_length <= len(before)
            ):
                break
            lengths.append(call.context_length)
    assert plan.slides_after["listening"] == len(lengths) - 1 >= plan.slides_after["speaking"]
    if len(lengths) > len(seconds):
        assert plan.total_tokens == lengths[len(seconds)]


def test_the_built_in_sizes_are_those_of_the_full_model(hollow_folder):
    read, usual = read_sizes(hollow_folder, None), ModelSizes()
    voice = {"voice_tokens": usual.voice_tokens, "clip_samples": usual.clip_samples}
    assert replace(read, tokenizer=None, weights=usual.weights, **voice) == usual
    # Each instruction set pads its panels a little differently.
    assert read.weights == pytest.approx(usual.weights, rel=0.01)


@pytest.mark.parametrize("mode", ["chat", "duplex"])
def test_the_templates_are_counted_exactly_without_the_vocabulary(mode):
    official = load_tokenizer(kit.whole_kit() / "profiles/tokenizer-official")
    picture = extent.describe(None, (1500, 1500), 16000)
    extents = picture * 11 if mode == "chat" else extent.describe(3, (640, 480), None)
    options, sizes = minicpm.Options(mode=mode, speak=True), ModelSizes()
    plans = [
        minicpm.Planner(extents, options, each).plan()
        for each in (sizes, replace(sizes, tokenizer=official))
    ]
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    ("precision", "speech"), [("fast", None), ("exact", None), ("fast", "exact"), ("exact", "fast")]
)
def test_a_sessions_memory(tiny_folder, precision, speech):
    precisions = {"precision": precision, "speech_precision": speech}
    native = omni.Model.load(tiny_folder, device="cpu", **precisions)._native
    for mode, speak in (("chat", False), ("duplex", False), ("duplex", True)):
        voice = omni.Voice([0] * 500, np.zeros((1000, 80)), np.ones(192))  # as it assumes
        options = {"mode": mode, "speak": speak, "voice": voice, **precisions}
        memory = omni.plan(duration=1, model=tiny_folder, context=777, **options).memory
        held = runtime.session_bytes(native, 777, mode == "duplex", speak)
        assert memory.cache + memory.state == held
        loaded = omni.Model.load(tiny_folder, device="cpu", speech=speak, **precisions)
        assert memory.weights == loaded._native.weight_bytes


def write_video(path, size, frames, rate):
    with av.open(str(path), "w") as file:
        track = file.add_stream("mpeg4", rate, width=size[0], height=size[1])
        frame = av.VideoFrame.from_ndarray(np.zeros((size[1], size[0], 3), np.uint8))
        for frame.pts in range(frames):
            frame.time_base = 1 / rate
            file.mux(track.encode(frame))
        file.mux(track.encode(None))
    return path


@pytest.mark.parametrize("index", range(len(RECORDED)))
def test_qwen_gives_what_llama_factory_gave(tmp_path, index):
    case = json.loads(RECORDED[index])
    source = omni.Image(np.zeros(case["size"][::-1], np.uint8))
    if "form" in case:
        path = tmp_path / f"video.{case['form']}"
        source = write_video(path, case["size"], case["frames"], Fraction(case["rate"]))
    options = case["options"] | {"audio_samples": case.get("samples")}
    plan = omni.plan(source, target="qwen3-omni", **options)
    runs = itertools.groupby(plan.timeline, lambda span: span.kind[0].upper())
    spelled = " ".join(f"{sum(span.tokens for span in spans)}{kind}" for kind, spans in runs)
    assert [[*plan.grid_thw], spelled, plan.total_tokens] == [
        case[name] for name in ("grid", "runs", "total")
    ]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(["plan", *map(str, arguments)]) == status
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output) if "--json" in arguments else output

    return run


@pytest.mark.parametrize("interleaved", [[], ["--use-audio-in-video"]])
def test_the_published_example(run, interleaved):
    arguments = ["--for", "qwen3-omni", "--duration", 66.17, "--size", "376x815", *interleaved]
    arguments += [
        "--audio-samples",
        1_057_300,
        "--video-maxlen",
        256,
        "--video-max-pixels",
        400_000,
    ]
    result = run(*arguments, "--json")
    names = ("grid_thw", "video_tokens", "audio_tokens", "media_tokens")
    assert [result[name] for name in names] == [[66, 50, 24], 19_800, 860, 20_660]
    assert "132 frames at 384 x 800, grid [66, 50, 24]: 19,800 tokens" in run(*arguments)


def test_a_silent_video_has_no_audio_markers():
    plan = omni.plan(duration=4, size=(64, 64), audio_samples=0, target="qwen3-omni")
    assert plan.total_tokens == plan.media_tokens + 2


def test_files_are_told_by_their_content(run, tmp_path):
    names = ["large.png", "talk.wav", "clip.mp4"]
    files = [shutil.copy(kit.MEDIA / name, tmp_path / f"{name}.dat") for name in names]
    result = run(*files[:2], "--json")
    picture, sound = result["inputs"]
    assert (picture["kind"], picture["slices"], sound["kind"]) == ("image", [2, 2], "audio")
    assert (result["media_tokens"], result["audio_tokens"]) == (5 * 64 + 94, 94)
    assert "grid_thw" not in result
    assert "slides after 50 s listening" in run(files[2], "--mode", "duplex")
    assert run(files[2], "--for", "qwen3-omni", "--use-audio-in-video", "--json")["audio_tokens"]


@pytest.mark.parametrize("target", ["minicpm-o-4.5", "qwen3-omni"])
@pytest.mark.parametrize("media", [{"duration": 50}, {}])
@pytest.mark.parametrize("share", [0.3, 0.7, 1.5])
def test_a_proposal_fits_and_wastes_little(target, media, share):
    media = media | {"size": (1920, 1080), "target": target}
    whole = omni.plan(**media).total_tokens
    plan = omni.plan(**media, fit=int(whole * share))
    assert plan.total_tokens == whole
    assert omni.plan(**media, **plan.fit).total_tokens == plan.fit_tokens <= whole * share
    assert plan.fit_tokens > 0.4 * whole * share if share < 1 else plan.fit_tokens == whole


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to plan"),
        (["missing.mp4"], "missing.mp4"),
        ([__file__], "known format"),
        (["--duration", "nan"], "duration"),
        (["--duration", 1e9], "21,600"),
        (["--duration", 10, "--audio-samples", 16000], "not both"),
        (["--size", "0x5"], "side"),
        (["--size", "99999x99999"], "limit"),
        (["--duration", 600, "--fit", 100], "the least is"),
        (["--duration", 5, "--video-fps", 1], "--for qwen3-omni"),
        (["--duration", 5, "--for", "qwen3-omni", "--fps", 1], "--for minicpm"),
        (["--size", "5x5", "--mode", "duplex"], "one video or sound"),
        (["--size", "9000000x1", "--for", "qwen3-omni"], "too thin"),
    ],
)
def test_faults(run, arguments, cause):
    assert cause in run(*arguments, status=1)
