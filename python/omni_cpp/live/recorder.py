"""The recording of a call."""

from __future__ import annotations

import logging
import os
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from omni_cpp.files import replacing
from omni_cpp.media.pcm import RATE, Samples, to_sixteen_bits

MAX_HOURS = 18  # a WAV file holds 4 GiB

_log = logging.getLogger("omni_cpp")


@contextmanager
def recording(path: str | os.PathLike[str] | None) -> Iterator[Callable[[Samples, Samples], None]]:
    """Gives a function that appends the user's sound on the left and the model's on the right."""
    if path is None:
        yield lambda *_: None
        return
    with replacing(path) as file, wave.open(file, "wb") as writer:
        writer.setparams((2, 2, RATE, 0, "NONE", ""))

        def append(user: Samples, model: Samples) -> None:
            room = MAX_HOURS * 3600 * RATE - writer.tell()
            if 0 < room <= len(user):
                _log.warning("the recording is full after %d hours; the call goes on", MAX_HOURS)
            writer.writeframesraw(to_sixteen_bits(np.stack([user, model], 1)[:room]).tobytes())

        yield append
