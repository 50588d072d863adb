"""Where encoded media comes from, and how its faults are reported."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from omni_cpp.errors import MediaError

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview


@contextmanager
def reporting(name: str) -> Iterator[None]:
    """Turns a failure into a one-line `MediaError` that starts with `name`."""
    try:
        yield
    except MediaError as error:
        raise MediaError(f"{name}: {error}") from None
    except ImportError as error:
        raise MediaError(f"{name}: {error}; run `pip install Pillow av`") from error
    except MemoryError as error:
        raise MediaError(f"{name}: there is not enough memory to decode it") from error
    except Exception as error:  # on damaged data, decoders raise nearly every built-in type
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise MediaError(f"{name}: it is cut off or damaged ({cause}); get a whole copy") from error


def printable(path: str) -> str:
    return path if path.isprintable() and path else repr(path)


class Source:
    """A file or its bytes, which can be opened any number of times. A path is never a URL."""

    def __init__(self, x: Encoded, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.content: str | bytes
        if isinstance(x, bytes | bytearray | memoryview):
            self.content = bytes(x)
            self.name = f"<{len(self.content)} bytes>"
        elif isinstance(x, str | os.PathLike):
            self.content = os.fsdecode(x)
            self.name = printable(self.content)
        else:
            raise MediaError(f"cannot read media from a {type(x).__name__}; pass a path or bytes")

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            self._check_size(len(self.content))
            return io.BytesIO(self.content)
        try:
            status = os.stat(self.content)
            if not stat.S_ISREG(status.st_mode):
                raise MediaError("it is a folder, pipe or device; pass a file or its bytes")
            self._check_size(status.st_size)
            return open(self.content, "rb")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise MediaError(f"cannot open it ({cause}); check the path") from None

    def _check_size(self, size: int) -> None:
        if size == 0:
            raise MediaError("it is empty; get a whole copy")
        if size > self._max_bytes:
            raise MediaError(
                f"it is over the limit of {self._max_bytes >> 30} GiB; make it smaller"
            )
