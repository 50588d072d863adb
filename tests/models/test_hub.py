"""Getting models from the Hub: the real client, and a mock Hub on localhost."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import huggingface_hub
import kit
import pytest
from adapters import factors, save_adapter, split_decoder
from mock_hub import files_of

import omni_cpp as omni
from omni_cpp import default_voice
from omni_cpp.cli import main
from omni_cpp.models import ALL_PARTS, hub, locate
from omni_cpp.models.layout import (
    AUDIO,
    CHECKPOINT,
    CLIP,
    OFFICIAL,
    PART_FILES,
    PROMPT_CACHE,
    VISION,
)

F16, Q4 = "MiniCPM-o-4_5-F16.gguf", "MiniCPM-o-4_5-Q4_K_M.gguf"
SPEECH = PART_FILES["speech"]
# Finding and fetching read no file, so a few bytes stand for each.
PUBLISHED = {name: name.encode() for name in (F16, Q4, *SPEECH, VISION, AUDIO, "README.md")}
VOICE = (kit.MEDIA / "voice.wav").read_bytes()


@pytest.fixture(autouse=True)
def official(mock_hub, monkeypatch, tmp_path):
    """Returns the commit of the GGUF repository."""
    monkeypatch.setenv("OMNI_CPP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_TIMEOUT_SECONDS", 5)
    mock_hub.push(CHECKPOINT, {CLIP: VOICE, "config.json": b"{}", "model.safetensors": b"large"})
    return mock_hub.push(OFFICIAL, PUBLISHED)


@pytest.fixture
def silence(mock_hub, monkeypatch):
    def begin():
        monkeypatch.setattr(hub, "_TIMEOUT_SECONDS", 0.05)
        mock_hub.go_silent()

    return begin


def get(source=OFFICIAL, quant=None, parts=ALL_PARTS, **options):
    return locate(source, quant, parts, **options)


def refusal(*arguments, **options):
    with pytest.raises(omni.Error) as caught:
        get(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def models(capsys, *arguments):
    capsys.readouterr()
    assert main(["models", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_only_what_is_needed_is_fetched_and_only_once(mock_hub):
    assert get(parts=["decoder"]).decoder.read_bytes() == Q4.encode()
    assert mock_hub.fetched == [Q4]
    get(parts=["decoder", "audio"])
    assert mock_hub.fetched == [Q4, AUDIO, CLIP]
    get()
    assert sorted(mock_hub.fetched) == sorted({*PUBLISHED, CLIP} - {F16, "README.md"})


def test_a_cached_model_asks_nothing_even_after_a_new_commit(mock_hub):
    first = get()
    mock_hub.push(OFFICIAL, PUBLISHED | {Q4: b"retrained"})
    mock_hub.requests.clear()
    assert get() == first
    assert not mock_hub.requests


def test_a_cached_model_outlasts_another_programs_download(mock_hub, silence):
    first = get()
    mock_hub.push(OFFICIAL, PUBLISHED | {"README.md": b"news"})
    huggingface_hub.hf_hub_download(OFFICIAL, "README.md")  # which moves `main`
    silence()
    assert get() == first
    assert not mock_hub.requests


@pytest.mark.parametrize("left_out", [None, Q4, PROMPT_CACHE, SPEECH[2]])
def test_a_cache_that_was_filled_file_by_file(mock_hub, left_out):
    for name in PUBLISHED.keys() - {left_out}:
        huggingface_hub.hf_hub_download(OFFICIAL, name)
    mock_hub.requests.clear()
    assert get().decoder.name == Q4
    assert left_out in mock_hub.fetched if left_out else not mock_hub.requests


@pytest.mark.parametrize("name", [Q4, PROMPT_CACHE])
def test_half_a_download_is_not_taken_for_a_whole_one(mock_hub, silence, name):
    get(parts=["audio"])
    mock_hub.broken.add(name)
    refusal()
    silence()
    assert "cannot be reached" in refusal()
    mock_hub.is_silent, mock_hub.broken = False, set()
    assert (get().folder / name).read_bytes() == name.encode()
    assert mock_hub.fetched.count(AUDIO) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_stops_a_download_and_keeps_its_whole_files(mock_hub, number):
    mock_hub.stalled.add(Q4)
    command = [sys.executable, "-m", "omni_cpp", "models", "pull"]
    settings = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert mock_hub.has_stalled.wait(60)
            process.send_signal(number)
            told = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number and "Traceback" not in told
    assert not list(mock_hub.cache.rglob("*.incomplete"))
    mock_hub.stalled.clear()
    assert get().decoder.read_bytes() == Q4.encode()
    assert mock_hub.fetched.count(AUDIO) == 1


def test_a_checkpoint_that_lacks_its_assets_is_not_taken_for_whole(mock_hub, checkpoint_of):
    mock_hub.push("ada/tuned", files_of(checkpoint_of("tiny")) | {CLIP: VOICE})
    huggingface_hub.hf_hub_download("ada/tuned", "config.json")  # sets `main`, with no listing
    mock_hub.broken.add(CLIP)
    refusal("ada/tuned", "F16")
    mock_hub.broken.clear()
    assert (get("ada/tuned", "F16").folder / CLIP).read_bytes() == VOICE


def test_pull_updates_and_an_interrupted_pull_leaves_the_old_model(mock_hub, capsys, caplog):
    first = get()
    mock_hub.push(OFFICIAL, PUBLISHED | {Q4: b"retrained"})
    mock_hub.broken.add(Q4)
    assert main(["models", "pull"]) == 1
    assert get() == first and "earlier commit" not in caplog.text

    mock_hub.broken.clear()
    mock_hub.fetched.clear()
    pulled = models(capsys, "pull")
    assert mock_hub.fetched == [Q4]
    assert get().decoder.read_bytes() == b"retrained"
    assert pulled["decoder"] == str(get().decoder)


def test_a_cached_decoder_stands_in_only_when_the_hub_is_out_of_reach(silence, caplog):
    get(quant="F16")
    silence()
    assert get(quant="Q4_K_M").decoder.name == F16
    assert "no Q4_K_M decoder" in caplog.text


def test_revisions(mock_hub, official, silence, tiny_folder):
    mock_hub.push(OFFICIAL, PUBLISHED | {Q4: b"trial"}, branch="trial")
    mock_hub.push(OFFICIAL, PUBLISHED | {Q4: b"newest"})
    want = {None: b"newest", "trial": b"trial", official: Q4.encode()}
    get(parts=["decoder"])
    for revision in ("trial", official, None):  # the whole of another revision does not stand in
        assert get(revision=revision).decoder.read_bytes() == want[revision]
    assert "no revision 'v9'" in refusal(revision="v9")
    assert "not a Hub repository" in refusal(tiny_folder, revision="trial")
    silence()
    assert {each: get(revision=each).decoder.read_bytes() for each in want} == want
    assert not mock_hub.requests


@pytest.mark.parametrize(
    ("repository", "token", "cause"),
    [
        (OFFICIAL, None, "gated repository"),
        (OFFICIAL, "hf_stranger", "gated repository"),
        (OFFICIAL, "hf_expired", "does not accept your token"),
        ("openbmb/mistyped", None, "no such repository"),
        ("openbmb/mistyped", "hf_member", "no such repository"),
    ],
)
def test_a_refusal_names_its_cause(mock_hub, monkeypatch, repository, token, cause):
    mock_hub.gated.add(OFFICIAL)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    message = refusal(repository)
    assert cause in message and "hf_" not in message
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    assert get().decoder.is_file()


@pytest.mark.parametrize(
    "fault",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"CAS service error : IO Error: {os.strerror(errno.ENOSPC)} (os error 28)"),
    ],
)
def test_a_full_disk_names_its_cause(mock_hub, monkeypatch, fault):
    def write(*_, **__):
        raise fault

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    assert f"written to {mock_hub.cache} ({os.strerror(errno.ENOSPC)}); make room" in refusal()


def test_offline_mode_names_itself(mock_hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()
    assert not mock_hub.requests


def test_an_unreachable_hub_gives_the_command_one_line():
    with socket.socket() as deaf:  # bound but not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        settings = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        command = [sys.executable, "-m", "omni_cpp", "chat", "Hello"]
        result = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"omni-cpp: {OFFICIAL}: ") and "connection" in line


def test_the_default_voice_comes_with_the_model(
    mock_hub, tiny, tiny_folder, load, monkeypatch, silence, caplog
):
    monkeypatch.setattr(default_voice, "OFFICIAL_VOCABULARY_SIZE", len(tiny._native.tokenizer))
    mock_hub.push(OFFICIAL, files_of(tiny_folder, "assets"))
    mock_hub.push(CHECKPOINT, files_of(tiny_folder, "MiniCPM") | {CLIP: VOICE})
    get()
    silence()
    model = load()
    assert len(model._default_voice.clip.samples) == len(kit.samples("voice.wav"))
    assert model._default_voice.prompt is not None
    assert not mock_hub.requests and not caplog.text


def test_a_local_copy_speaks_without_the_network_and_pull_brings_its_clip(
    mock_hub, tiny, tiny_folder, tmp_path, load, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(default_voice, "OFFICIAL_VOCABULARY_SIZE", len(tiny._native.tokenizer))
    folder = shutil.copytree(tiny_folder, tmp_path / "copy")
    with load(folder).session("duplex", seed=0, context=256) as call:
        call.prefill(omni.Audio(kit.samples("talk.wav")[:16000]))
        forced = tiny.tokenize("<|speak|>Hello<|chunk_eos|>", special=True).tolist()
        assert any(isinstance(x, omni.Speech) for x in call.generate(force_tokens=forced))
    assert not mock_hub.requests and "omni-cpp models pull" in caplog.text
    models(capsys, "pull", folder)
    assert mock_hub.fetched == [CLIP]
    assert load(folder)._default_voice.clip is not None


def test_a_voice_that_cannot_be_fetched_does_not_stop_the_model(mock_hub, caplog):
    mock_hub.gated.add(CHECKPOINT)
    assert get().decoder.is_file()
    assert "default voice was not fetched" in caplog.text
    assert main(["models", "pull"]) == 1


def test_every_split_of_a_decoder_is_fetched_and_listed(mock_hub, capsys, silence):
    splits = [f"Little [v2]-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    mock_hub.push("ada/little", {name: name.encode() for name in [*splits, "Little-F16.gguf"]})
    mock_hub.broken.add(splits[2])
    refusal("ada/little", "Q8_0")
    (row,) = models(capsys, "list")["models"]
    assert not row["decoders"] and row["note"] == f"lacks splits of {splits[0]}"
    mock_hub.broken.clear()
    assert get("ada/little", "q8_0").decoder.name == splits[0]
    assert sorted(mock_hub.fetched) == splits
    assert models(capsys, "list")["models"][0]["decoders"] == splits[:1]


def test_a_checkpoint_and_an_adapter_from_the_hub(
    mock_hub, checkpoint_of, tmp_path, capsys, silence
):
    adapter = save_adapter(tmp_path / "a", factors("llm.model.layers.0.mlp.up_proj", (512, 256)))
    mock_hub.push("ada/tuned", files_of(checkpoint_of("tiny")) | {CLIP: VOICE, "log.bin": b"."})
    mock_hub.push("ada/lora", files_of(adapter) | {"optimizer.pt": b"large"})
    mock_hub.push("ada/bert", {"config.json": b'{"model_type": "bert"}'})
    huggingface_hub.snapshot_download("ada/bert")
    assert "give it to --lora" in refusal("ada/lora")
    assert "lacks adapter_config.json" in refusal(lora="ada/tuned")
    pulled = models(capsys, "pull", "ada/tuned", "--lora", "ada/lora", "--quant", "F16")
    assert not {"log.bin", "optimizer.pt"} & set(mock_hub.fetched)
    silence()
    assert str(get("ada/tuned", "F16", lora="ada/lora").folder) == pulled["folder"]
    assert main(["convert", "ada/tuned", str(tmp_path / "out"), "--quant", "F16"]) == 0
    assert not mock_hub.requests

    rows = {row["name"]: row for row in models(capsys, "list")["models"]}
    made = os.path.basename(pulled["folder"])
    assert list(rows) == ["ada/lora", "ada/tuned", made]
    assert rows["ada/lora"]["bytes"] >= sum(map(len, files_of(adapter).values()))
    assert (rows[made]["bytes"], rows[made]["source"]) == (pulled["bytes"], "ada/tuned")

    assert main(["models", "rm", "ada/lora", "ada/mistyped"]) == 1  # and removes nothing
    assert models(capsys, "rm", "ada/tuned")["removed"] == ["ada/tuned", made]
    assert [row["name"] for row in models(capsys, "list")["models"]] == ["ada/lora"]
    assert hub.cached_repositories() == ["ada/bert", "ada/lora"]


def test_the_size_of_a_download_counts_each_file_once(mock_hub, capsys):
    weights = bytes(3_000_000)
    mock_hub.push("ada/little", {"Little.gguf": weights})
    get("ada/little")
    mock_hub.push("ada/little", {"Little.gguf": weights, "README.md": b"news"})
    get("ada/little", update=True)
    assert main(["models", "list"]) == 0
    assert capsys.readouterr().out.split() == [
        "ada/little",
        "3.0",
        "MB",
        "Little.gguf",
        "total",
        "3.0",
        "MB",
    ]


def test_a_split_decoder_from_the_hub_answers(mock_hub, tiny, tiny_folder, tmp_path, load):
    split_decoder(tiny_folder / F16, tmp_path / "splits")
    mock_hub.push("ada/split", files_of(tmp_path / "splits"))
    model = load("ada/split", precision="exact", vision=False, audio=False, speech=False)
    assert (
        model.chat("Hi", max_tokens=4, seed=0).tokens
        == tiny.chat("Hi", max_tokens=4, seed=0).tokens
    )
