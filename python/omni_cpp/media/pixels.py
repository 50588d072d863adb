"""An array of any depth, with or without transparency, as 8-bit RGB."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from omni_cpp.errors import MediaError
from omni_cpp.media import limits

if TYPE_CHECKING:
    import av

Pixels = NDArray[np.uint8]

SENSOR_BITS = (8, 10, 12, 14, 16)  # what cameras keep in 16-bit values
WHITE, GREY, BLACK = 255, 128, 0
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def frame_to_array(frame: av.VideoFrame, format: str, width: int | None = None) -> NDArray[Any]:
    # PyAV keeps a scaler for each of our threads. If that had threads of its own, a forked child
    # would wait for them for ever, as it frees the scaler.
    return frame.to_ndarray(format=format, width=width, threads=1)


def to_rgb(array: NDArray[Any]) -> Pixels:
    """A copy of grey, grey and alpha, RGB or RGBA."""
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4 or array.size == 0:
        raise MediaError(f"its shape is {array.shape}; pass [height, width, 1 to 4 channels]")
    height, width, channels = array.shape
    limits.check_pixels(width, height, limits.MAX_PICTURE_PIXELS)
    has_alpha = channels in (2, 4)
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[:] = _to_bytes(array[:, :, :-1] if has_alpha else array)
    if has_alpha and (alpha := _to_bytes(array[:, :, -1])).min() < 255:
        opacity = alpha.astype(np.uint16)
        behind = (255 - opacity) * _choose_ground(pixels, alpha) + 127
        for channel in range(3):
            pixels[:, :, channel] = (pixels[:, :, channel] * opacity + behind) // 255
    return pixels


def stretched(values: NDArray[Any]) -> NDArray[np.float32]:
    """Measurements that have no fixed range, from their least at 0 to their greatest at 1."""
    values = values.astype(np.float32)
    known = np.isfinite(values)
    least, most = (values[known].min(), values[known].max()) if known.any() else (0, 0)
    return np.where(known, (values - least) / (most - least or 1), np.float32(0))


def _choose_ground(pixels: Pixels, alpha: Pixels) -> int:
    """White, unless what is drawn would vanish on it. Only its outline touches the ground."""
    outline = np.zeros(alpha.shape, bool)
    for opacity, marks in ((alpha, outline), (alpha.T, outline.T)):
        marks[1:] |= opacity[1:] > opacity[:-1]
        marks[:-1] |= opacity[:-1] > opacity[1:]
    if not outline.any():
        return WHITE
    lightness, weights = pixels[outline] @ LUMA, alpha[outline]
    mean, bright, dark = (
        np.average(each, weights=weights) for each in (lightness, lightness > 232, lightness < 48)
    )
    if mean < 176 and bright < 0.2:
        return WHITE
    return BLACK if dark < 0.05 else GREY


def _to_bytes(array: NDArray[Any]) -> Pixels:
    kind, item_bytes = array.dtype.kind, array.dtype.itemsize
    if kind == "u" and item_bytes <= 2:
        return array if item_bytes == 1 else (array >> (_depth(array) - 8)).astype(np.uint8)
    if kind not in "buif":
        raise MediaError(f"its values are {array.dtype}; pass uint8")
    levels = np.rint(array * np.float32(255)) if kind in "bf" else array
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise MediaError(
            f"its values run from {array.min()} to {array.max()}; "
            "pass integers from 0 to 255 or floats from 0 to 1"
        )
    return np.asarray(levels, np.uint8)


def _depth(array: NDArray[np.uint16]) -> int:
    """How many of the 16 bits are in use, which files seldom state."""
    bits = next(bits for bits in SENSOR_BITS if int(array.max()) < 1 << bits)
    # Multiples of 257 are 8-bit levels widened to the whole range, so such a picture is just dark.
    return bits if bits == 16 or (array % 257).any() else 16
