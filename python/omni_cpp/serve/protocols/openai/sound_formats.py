"""Speech in the formats of OpenAI's API."""

from __future__ import annotations

import io
import math
import wave
from fractions import Fraction
from typing import Literal

import av
import numpy as np

from omni_cpp.serve.request import Samples

Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"]

SAMPLE_RATE = 24_000  # of OpenAI's speech, and of a `Speech` event
MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "pcm16": "audio/pcm",
}
# The container and the codec.
_COMPRESSED = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
}


def to_pcm(samples: Samples) -> bytes:
    levels = np.rint(samples.clip(-1, 32767 / 32768) * 32768)
    return bytes(levels.astype("<i2").tobytes())


def to_format(samples: Samples, name: Format) -> bytes:
    if name in ("pcm", "pcm16"):
        return to_pcm(samples)
    file = io.BytesIO()
    if name == "wav":
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
            writer.writeframes(to_pcm(samples))
    elif len(samples):
        container_name, codec = _COMPRESSED[name]
        with av.open(file, "w", container_name) as container:
            track = container.add_stream(codec, SAMPLE_RATE, layout="mono")
            assert isinstance(track, av.AudioStream)
            container.mux(track.encode(_frame(samples)))
            container.mux(track.encode(None))
    return file.getvalue()


def at_speed(samples: Samples, speed: float) -> Samples:
    """At the same pitch."""
    if speed == 1 or not len(samples):
        return samples
    graph = av.filter.Graph()
    source = graph.add_abuffer(
        sample_rate=SAMPLE_RATE, format="flt", layout="mono", time_base=Fraction(1, SAMPLE_RATE)
    )
    # One filter goes no slower than half.
    factors = [speed] if speed >= 0.5 else [math.sqrt(speed)] * 2
    tempos = [graph.add("atempo", str(factor)) for factor in factors]
    graph.link_nodes(source, *tempos, graph.add("abuffersink")).configure()
    graph.push(_frame(samples))
    graph.push(None)
    pieces = [samples[:0]]
    while True:
        try:
            frame = graph.pull()
        except EOFError:
            return np.concatenate(pieces)
        assert isinstance(frame, av.AudioFrame)
        pieces.append(frame.to_ndarray()[0].astype(np.float32))


def _frame(samples: Samples) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    return frame
