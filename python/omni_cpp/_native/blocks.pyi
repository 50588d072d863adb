import numpy as np
from numpy.typing import ArrayLike, NDArray

def quantize(values: ArrayLike, type_id: int) -> NDArray[np.uint8]:
    """The values, in row-major order, as flat bytes of a GGUF type. Releases the GIL."""

def dequantize(blocks: NDArray[np.uint8], type_id: int, /) -> NDArray[np.float32]: ...
