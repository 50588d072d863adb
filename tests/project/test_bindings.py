"""What only the tests need is in `_native.probe`, which the released package does not have."""

import re
from pathlib import Path

import omni_cpp as omni
from omni_cpp import _native

PACKAGE = Path(omni.__file__).parent
SOURCE = "\n".join(
    file.read_text("utf-8") for file in {*PACKAGE.rglob("*.py"), *PACKAGE.glob("convert/*.py")}
)
BINDINGS = Path(__file__).parents[2] / "csrc/bindings"


def test_the_package_uses_every_shipped_binding():
    native = "\n".join(file.read_text("utf-8") for file in BINDINGS.glob("*.cpp"))
    names = set(re.findall(r'\.(?:def(?!_submodule)\w*|attr)\(\s*"([A-Za-z]\w*)"', native))
    names -= set(re.findall(r'\)\s*\.attr\("(\w+)"\)', native))  # Python's own, which they call
    assert len(names) > 100
    assert {name for name in names if not re.search(rf"\b{name}\b", SOURCE)} == set()


def test_the_package_does_without_the_probe():
    assert hasattr(_native, "probe")
    assert not re.search(r"_native(\.probe\b| import .*\bprobe\b)", SOURCE)
