"""`omni-cpp chat` by turns, prompts in files, and replies in notebooks."""

import base64
import io
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import time

import kit
import numpy as np
import pytest
from probing import text_of

import omni_cpp as omni
from omni_cpp.cli import main

SETTINGS = ["--device", "cpu", "--precision", "exact", "--temperature", "0", "--max-tokens", "6"]
GREEDY = omni.Sampling(temperature=0)


@pytest.fixture
def chat(tiny_folder, capsys, monkeypatch):
    def chat(typed, *arguments, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), newline="\n"))
        command = ["chat", "-m", str(tiny_folder), "--json", *SETTINGS, *map(str, arguments)]
        assert main(command) == status
        output, errors = capsys.readouterr()
        return errors if status else [json.loads(line)["text"] for line in output.splitlines()]

    return chat


def replies(model, *messages, **options):
    texts = []
    with model.session(sampling=GREEDY, **options) as session:
        for parts in messages:
            session.prefill(*parts)
            texts.append(text_of(session.generate(max_tokens=6)))
    return texts


def test_history_and_attachments(chat, tiny, tmp_path):
    picture, sound = tmp_path / "my 猫's.png", kit.MEDIA / "question.wav"
    shutil.copy(kit.MEDIA / "small.png", picture)
    dropped = re.sub("([ '])", r"\\\1", str(picture))
    typed = f"\ufeffHi\r\n\n/image {picture}\n/image {dropped} \nTwo\\\nlines\n"
    typed += f"/audio {sound}\n/send\n//etc\n/quit\nunread\n"
    image = omni.Image(picture)
    messages = [["Hi"], [image, image, "Two\nlines"], [omni.Audio(sound)], ["/etc"]]
    want = replies(tiny, *messages, system="Be brief.")
    assert chat(typed.encode(), "--system", "Be brief.") == want
    assert want[3] != replies(tiny, ["/etc"], system="Be brief.")[0]


def test_undo_and_reset(chat, tiny):
    typed = f"One\nWrong\n/video {kit.MEDIA / 'clip.mp4'}\n/undo\n/undo\nTwo\n/reset\nTwo\n"
    first, _, second, alone = chat(typed.encode())
    assert [first, second, alone] == replies(tiny, ["One"], ["Two"]) + replies(tiny, ["Two"])


def test_speech_gathers_in_one_file(chat, tmp_path):
    for name, typed in (("one", b"Hi\n"), ("two", b"Hi\nMore\n")):
        chat(typed, "--speak", tmp_path / name, "--seed", 1)
    assert 0 < omni.Audio(tmp_path / "one").duration < omni.Audio(tmp_path / "two").duration


@pytest.mark.parametrize(
    ("typed", "cause"),
    [(b"/image no.png\nHi\n", "no.png"), (b"/imgae x\n", "/help"), (b"caf\xe9\n", "UTF-8")],
)
def test_a_script_stops_at_a_fault(chat, typed, cause):
    assert cause in chat(typed, status=1)


def test_a_person_goes_on_after_a_fault_and_after_ctrl_c(tiny_folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "omni_cpp", "chat", "-m", tiny_folder, "--threads", "1"]
    command += ["--min-tokens", "4000"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(pattern):
        shown, deadline = b"", time.monotonic() + 120
        while not re.search(pattern, shown, re.DOTALL):
            assert process.poll() is None and time.monotonic() < deadline, shown
            shown += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""

    try:
        read_until(rb"/help\..*> ")
        os.write(ours, b"/image no.png\n")
        read_until(rb"cannot open it.*> ")
        os.write(ours, b"Pasted\nlines\n")  # one message, or the second would start a reply
        read_until(rb"lines.{60}")
        process.send_signal(signal.SIGINT)
        read_until(rb"\(stopped\).*> ")
        os.write(ours, b"/quit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(chat, tiny, tmp_path, start, line_end):
    for name, text in (("prompt", "Où?\n你好\n"), ("system", "Be\nbrief.\n\n")):
        (tmp_path / name).write_bytes((start + text.replace("\n", line_end)).encode())
    got = chat(b"", "--prompt-file", tmp_path / "prompt", "--system-file", tmp_path / "system")
    assert got == replies(tiny, ["Où?\n你好"], system="Be\nbrief.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Où?".encode("cp1252"), "save it as UTF-8"),
        ("Hi".encode("utf-16"), "save it as UTF-8"),
        ("Hi".encode("utf-16-le"), "save it as UTF-8"),
        (b"\xef\xbb\xbf\r\n", "empty"),
    ],
)
def test_unusable_prompt_files(chat, tmp_path, content, cause):
    (tmp_path / "prompt").write_bytes(content)
    assert cause in chat(b"", "--prompt-file", tmp_path / "prompt", status=1)


def test_a_reply_plays_in_a_notebook(tiny, tmp_path):
    reply = tiny.chat("Hi", speak=True, max_tokens=3, seed=0)
    reply.text = "<script>"
    reply.save(tmp_path / "reply.wav")
    text, sound = reply._repr_html_().split('<audio controls src="data:audio/wav;base64,')
    assert "&lt;script&gt;" in text
    assert base64.b64decode(sound.split('"')[0]) == (tmp_path / "reply.wav").read_bytes()
    reply.audio = np.zeros(0, np.float32)
    assert "<audio" not in reply._repr_html_()
