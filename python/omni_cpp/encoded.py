"""Media that has been through its tower, as a part that a session takes without running one."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omni_cpp._native import runtime
from omni_cpp.errors import MediaError


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """`rows` is `[views, 64, hidden]`: the overview, then a grid of slices `columns` wide."""

    rows: NDArray[np.float32] = field(repr=False)
    columns: int = 0

    def _native(self) -> runtime.EncodedPart:
        rows = np.asarray(self.rows)
        if rows.ndim != 3 or len(rows) == 0:
            shape = list(rows.shape)
            raise MediaError(f"an encoded picture is [views, tokens, hidden], not {shape}")
        return runtime.EncodedPart(rows, rows.shape[2], len(rows), self.columns, 0)


@dataclass(frozen=True, eq=False)
class EncodedAudio:
    """`rows` is `[tokens, hidden]`, of a sound of `samples` samples at 16 kHz."""

    rows: NDArray[np.float32] = field(repr=False)
    samples: int

    def _native(self) -> runtime.EncodedPart:
        rows = np.asarray(self.rows)
        if rows.ndim != 2:
            raise MediaError(f"an encoded sound is [tokens, hidden], not {list(rows.shape)}")
        return runtime.EncodedPart(rows, rows.shape[1], 0, 0, self.samples)
