"""Pictures, as upright 8-bit RGB."""

from __future__ import annotations

import sys
import threading
import warnings
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from omni_cpp.errors import MediaError
from omni_cpp.media import limits
from omni_cpp.media.source import Encoded, Source, printable, reporting

if TYPE_CHECKING:
    import PIL.Image

Pixels = NDArray[np.uint8]

# A list, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM")

_pillow_settings = threading.Lock()


class Image:
    """A picture from a path, a file's bytes, a PIL image or an array.

    `pixels` is uint8 `[height, width, 3]`, upright, with transparency on white. `max_slices`
    overrides, for this picture, how many slices it may be cut into.
    """

    pixels: Pixels
    max_slices: int | None

    def __init__(
        self, x: Encoded | PIL.Image.Image | NDArray[Any], max_slices: int | None = None
    ) -> None:
        if max_slices is not None and not (
            isinstance(max_slices, int | np.integer) and max_slices >= 1
        ):
            raise MediaError(f"max_slices must be a whole number from 1, not {max_slices!r}")
        self.max_slices = None if max_slices is None else int(max_slices)
        pillow = sys.modules.get("PIL.Image")
        if isinstance(x, np.ndarray):
            with reporting("picture array"):
                self.pixels = _from_array(x)
        elif pillow and isinstance(x, pillow.Image):
            with reporting(printable(str(getattr(x, "filename", "") or "PIL image"))):
                self.pixels = _from_pillow(x)
        else:
            source = Source(x, limits.MAX_PICTURE_BYTES)  # type: ignore[arg-type]
            with reporting(source.name), source.open() as file:
                self.pixels = _from_pillow(_open(file))

    def __repr__(self) -> str:
        return f"<Image {self.pixels.shape[1]} x {self.pixels.shape[0]}>"


class _UnknownFormat(MediaError):
    pass


def is_picture(file: BinaryIO) -> bool:
    try:
        _open(file)
    except _UnknownFormat:
        return False
    return True


def _open(file: BinaryIO) -> PIL.Image.Image:
    import PIL.Image

    # Pillow's own limit is a global, and would refuse the photos of a 200-megapixel phone.
    with _pillow_settings, warnings.catch_warnings():
        formats = _installed_formats()
        warnings.simplefilter("error", PIL.Image.DecompressionBombWarning)
        previous, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, limits.MAX_PICTURE_PIXELS
        try:
            return PIL.Image.open(file, formats=formats)
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise MediaError(
                f"it is over the limit of {limits.MAX_PICTURE_PIXELS:,} pixels; scale it down"
            ) from None
        except PIL.UnidentifiedImageError:
            cure = "" if "HEIF" in formats else " (HEIC needs `pip install 'omni-cpp[heic]'`)"
            raise _UnknownFormat(
                f"it is cut off or not a picture of a known format; save it as JPEG or PNG{cure}"
            ) from None
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = previous


def _installed_formats() -> list[str]:
    import importlib.util

    import PIL.Image

    PIL.Image.init()
    if "HEIF" not in PIL.Image.OPEN and importlib.util.find_spec("pi_heif"):
        importlib.import_module("pi_heif").register_heif_opener()
    return [name for name in FORMATS if name in PIL.Image.OPEN]


def _from_pillow(image: PIL.Image.Image) -> Pixels:
    from PIL import ImageOps

    limits.check_pixels(*image.size, limits.MAX_PICTURE_PIXELS)
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        return _from_array(np.asarray(image))
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        grey = np.asarray(image).clip(0, 65535).astype(np.uint16)
        if "transparency" in image.info:
            grey[grey == image.info["transparency"]] = 65535
        return _from_array(grey)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return _from_array(np.asarray(image))


def _from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4 or array.size == 0:
        raise MediaError(f"its shape is {array.shape}; pass [height, width, 1 to 4 channels]")
    height, width, channels = array.shape
    limits.check_pixels(width, height, limits.MAX_PICTURE_PIXELS)
    array = _to_bytes(array)
    pixels = np.empty((height, width, 3), np.uint8)
    if channels in (1, 3):
        pixels[:] = array
    else:
        ink = (255 - array[:, :, :-1]) * array[:, :, -1:].astype(np.uint16)
        pixels[:] = 255 - (ink + 127) // 255
    return pixels


def _to_bytes(array: NDArray[Any]) -> Pixels:
    kind, item_bytes = array.dtype.kind, array.dtype.itemsize
    if kind == "u" and item_bytes <= 2:
        return array if item_bytes == 1 else (array >> 8).astype(np.uint8)
    if kind not in "buif":
        raise MediaError(f"its values are {array.dtype}; pass uint8")
    levels = np.rint(array * np.float32(255)) if kind in "bf" else array
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise MediaError(
            f"its values run from {array.min()} to {array.max()}; "
            "pass integers from 0 to 255 or floats from 0 to 1"
        )
    return np.asarray(levels, np.uint8)
