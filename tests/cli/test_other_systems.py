"""The commands on stand-ins for Windows and macOS. `.ci/run.d/other-systems` checks the types."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest

import omni_cpp as omni
from omni_cpp.cli import interactive


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_every_module_imports_and_the_commands_run(system, tmp_path):
    shutil.copy(kit.MEDIA / "clip.mp4", tmp_path)
    (tmp_path / "call.wav").write_bytes(b"an older file")
    model = ["-m", "synthetic:tiny", "--device", "cpu", "--threads", "1", "--json"]
    commands = [
        ["duplex", "example:question", "--tail", "0", "--speak", "reply.mp3", *model],
        ["chat", "--max-tokens", "2", "--speak", "turns.wav", *model],
        ["talk", "--headphones", "--record", "call.wav", "--duration", "100", *model],
        ["serve", "--port", "0", *model[:-1]],
        ["plan", "clip.mp4"],
        ["doctor"],
        ["models", "list"],
    ]
    script = Path(__file__).parents[1] / "support/other_system.py"
    environment = os.environ | {"OMNI_CPP_CACHE": str(tmp_path / "缓存"), "PYTHONIOENCODING": ""}
    # Windows cannot remove a model that a process holds open, so that command gets its own.
    for each in (commands, [["models", "rm", "synthetic:tiny"]]):
        result = subprocess.run(
            [sys.executable, "-X", "warn_default_encoding", script, system, json.dumps(each)],
            input="Hi\nMore\n",
            capture_output=True,
            encoding="utf-8",
            cwd=tmp_path,
            env=environment,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        assert "Traceback" not in result.stderr
        assert result.stdout.endswith("你好\n")
    assert not list(tmp_path.rglob("*.gguf"))
    assert omni.Audio(tmp_path / "reply.mp3").duration >= 6
    assert omni.Audio(tmp_path / "turns.wav").duration > 0
    assert omni.Audio(tmp_path / "call.wav").duration == 1.5


def test_a_path_dropped_on_a_windows_terminal_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(interactive, "sys", SimpleNamespace(platform="win32"))
    for typed in (r"\\nas\photos\cat.jpg", r'"\\nas\my photos\cat.jpg"'):
        assert interactive._typed_path(typed + " ") == typed.strip('"')
