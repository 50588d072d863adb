"""The reference pages keep in step with the public names and flags."""

import re
import runpy
from pathlib import Path

import pytest

import omni_cpp as omni
from omni_cpp.cli import main

ROOT = Path(__file__).parents[2]
COMMANDS = (ROOT / "docs/commands.md").read_text("utf-8")


def test_the_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools/make_reference.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run python tools/make_reference.py"


@pytest.mark.parametrize("module", [omni, omni.engine, omni.duplex, omni.media])
def test_every_public_name_has_a_section(module):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert set(module.__all__) <= set(re.findall(r"### (\w+)", page))


@pytest.mark.parametrize("command", re.findall(r"## omni-cpp (.+)", COMMANDS))
def test_every_flag_that_help_shows_is_there(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    flags = set(re.findall(r"^  (?:-\w[^-]*)?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    section = COMMANDS.split(f"## omni-cpp {command}\n")[1].split("\n## ")[0]
    shared = COMMANDS.split("## Model flags")[1]
    assert {"--help"} < flags <= {"--help", *re.findall(r"--[\w-]+", section + shared)}
