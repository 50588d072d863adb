"""Sound and video files for tests, made with av."""

import io
from fractions import Fraction

import av
import numpy as np

WIDTH, HEIGHT = 64, 32


def tone(seconds, rate=16000):
    """A chirp, so that a shift in time shows, and the same curve at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 20 * time) * time)).astype(np.float32)


def numbered_picture(number):
    """Sixteen black or white bars, which spell `number` after lossy coding too."""
    bars = np.uint8(255 * (number >> np.arange(16) & 1))
    return np.tile(np.repeat(bars, WIDTH // 16)[None, :, None], (HEIGHT, 1, 3))


def picture_numbers(image):
    """The number of a picture, or of each cell of a stack."""
    cells = [
        image.pixels[top + HEIGHT // 2, left + 2 : left + WIDTH : WIDTH // 16, 1]
        for top in range(0, image.pixels.shape[0], HEIGHT + 6)
        for left in range(0, image.pixels.shape[1], WIDTH + 6)
    ]
    return [int((cell > 127) @ (1 << np.arange(16))) for cell in cells]


class Pipe(io.BytesIO):
    """A file that cannot go back to fill in its header, like a browser's recording."""

    def seekable(self):
        return False


def add_sound(container, codec, rate, spans):
    """`spans` are (start in seconds, samples), mono or [samples, channels]."""
    channels = 1 if spans[0][1].ndim == 1 else spans[0][1].shape[1]
    layout = av.AudioLayout(f"{channels}c")
    track = container.add_stream(codec, rate, layout=layout)
    if codec in ("aac", "libmp3lame", "libopus"):
        track.bit_rate = 64_000 * channels
    if codec == "wavpack":
        track.format = "s16p"

    def packets():
        for start, samples in spans:
            for at in range(0, len(samples), 1024):
                block = np.ascontiguousarray(samples[at : at + 1024], np.float32)
                frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "flt", layout.name)
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = round(start * rate) + at
                yield from track.encode(frame)
        yield from track.encode(None)

    return packets()


def add_pictures(container, codec, fps, times, pixel_aspect=None):
    """Picture i is `numbered_picture(i)` and has timestamp `times[i] / fps`."""
    options = {"g": "50", "threads": "1"} | ({"preset": "veryfast"} if codec == "libx264" else {})
    track = container.add_stream(codec, fps, options, width=WIDTH, height=HEIGHT)
    if pixel_aspect:
        track.codec_context.sample_aspect_ratio = pixel_aspect

    def packets():
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(numbered_picture(number))
            frame.pts, frame.time_base = time, 1 / Fraction(fps)
            yield from track.encode(frame)
        yield from track.encode(None)

    return packets()


def record(form, *, pictures=None, sound=None, pipe=False, options=None, path=None):
    """The bytes of a file; `pictures` and `sound` are the arguments of the two functions above."""
    file = Pipe() if pipe else io.BytesIO()
    with av.open(str(path) if path else file, "w", form, options or {}) as container:
        tracks = [add_pictures(container, *pictures)] if pictures else []
        tracks += [add_sound(container, *sound)] if sound else []
        packets = [packet for track in tracks for packet in track]
        container.start_encoding()
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path.read_bytes() if path else file.getvalue()


def sound_file(form, codec, samples, rate=16000, **options):
    return record(form, sound=(codec, rate, [(0, samples)]), **options)
