import numpy as np
from numpy.typing import ArrayLike, NDArray

from .runtime import GgufFile

def tensor_sizes(file: GgufFile, /) -> dict[str, tuple[list[int], int]]:
    """Each tensor's shape and stored bytes."""

def quantize(values: ArrayLike, type_id: int) -> NDArray[np.uint8]:
    """The values, in row-major order, as flat bytes of a GGUF type. Releases the GIL."""
