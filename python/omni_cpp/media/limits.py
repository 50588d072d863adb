"""How much input is too much. docs/media.md lists these."""

from numbers import Real

from omni_cpp.errors import MediaError

MAX_PICTURE_PIXELS = 1 << 28
MAX_FRAME_PIXELS = 1 << 26
MAX_PICTURE_BYTES = 2 << 30
MAX_RECORDING_BYTES = 256 << 30
MAX_STREAM_BYTES = 4 << 30
MAX_HOURS = 6
MIN_RATE = 1_000
MAX_RATE = 768_000
MAX_CHANNELS = 64
MAX_FPS = 60
MAX_STACK_FRAMES = 32
MAX_FRAMES = 16_384  # of one message: more than the largest context holds


def check_bound(name: str, value: object) -> None:
    """Of a caller's own limit, which may be None."""
    if not (value is None or (isinstance(value, Real) and float(value) > 0)):
        raise MediaError(f"{name} must be a number above 0, not {value!r}")


def check_length(seconds: float, max_seconds: float | None) -> None:
    if max_seconds is not None and seconds > max_seconds:
        raise MediaError(f"it lasts more than {max_seconds:,} s; cut it into parts")


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise MediaError(f"{width} x {height} pixels is over the limit of {limit:,}; scale it down")


def check_duration(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise MediaError(
            f"it lasts longer than the limit of {MAX_HOURS} hours; take a part with start and end"
        )


def check_rate(rate: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise MediaError(f"a sample rate of {rate} Hz is outside {MIN_RATE:,} to {MAX_RATE:,} Hz")
