"""omni.h, today's or the released one, as cffi reads it."""

import re
import subprocess
from pathlib import Path

RELEASED_HEADER = Path(__file__).parents[1] / "saved/omni-0.1.0.h"


def declarations(header):
    source = re.sub(r"#include.*", "", header.read_text("utf-8"))
    return subprocess.check_output(["cc", "-E", "-P", "-"], input=source, encoding="utf-8")


def read_header(header):
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(declarations(header))
    return ffi
