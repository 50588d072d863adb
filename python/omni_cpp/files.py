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
def atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """It raises OSError."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(target)
    finally:
        if os.path.exists(partial):
            partial.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise Error(f"{path}: it is not a regular file; try another path")
    try:
        with atomic(path) as file:
            yield file
    except OSError as error:
        raise Error(f"{path}: cannot write it ({error.strerror}); try another path") from None
