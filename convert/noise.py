"""Meaningless tensors that can be written as fast as a disk takes them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from omni_cpp._native import blocks

from . import recipe
from .tensors import PIECE_VALUES, Floats, Shape, Tensor

_RUN_VALUES = 256  # a whole number of blocks in every format
_POOL_RUNS = 1024


@dataclass
class Noise(Tensor):
    """Uniform values with a given mean and deviation.

    The tensor is a random sequence of runs from a small pool, so only the pool is ever encoded.
    """

    shape: Shape
    name: str
    mean: float
    deviation: float

    def read(self, start: int, stop: int) -> Floats:
        choices = self._choices()[start // _RUN_VALUES : -(-stop // _RUN_VALUES)]
        skipped = start % _RUN_VALUES
        runs: Floats = self._pool()[choices]
        return runs.reshape(-1)[skipped : skipped + stop - start]

    def encoded_pieces(self, stored: Type) -> Iterator[NDArray[np.uint8]]:
        pool = self._pool()
        encoded = blocks.quantize(pool, stored.value).reshape(len(pool), -1)
        choices = self._choices()
        for start in range(0, self.size, PIECE_VALUES):
            runs = choices[start // _RUN_VALUES : (start + PIECE_VALUES) // _RUN_VALUES]
            bytes_left = (self.size - start) * encoded.shape[1] // _RUN_VALUES
            yield encoded.take(runs, axis=0).reshape(-1)[:bytes_left]

    @property
    def _run_count(self) -> int:
        return -(-self.size // _RUN_VALUES)

    def _pool(self) -> Floats:
        runs = min(self._run_count, _POOL_RUNS)
        centred = recipe.uniform(self.name, runs * _RUN_VALUES).reshape(runs, -1) - 0.5
        return np.asarray(centred * (self.deviation * 12**0.5) + self.mean, np.float32)

    def _choices(self) -> NDArray[np.integer]:
        if self._run_count <= _POOL_RUNS:
            return np.arange(self._run_count)
        generator = np.random.default_rng(zlib.crc32(self.name.encode()))
        return generator.integers(_POOL_RUNS, size=self._run_count, dtype=np.uint16)
