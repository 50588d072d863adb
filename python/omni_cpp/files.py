"""Writing a file that appears whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from omni_cpp.errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise Error(f"{path}: it is not a regular file; try another path")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}); try another path") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
