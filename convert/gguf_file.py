"""Reads GGUF files back into plans, so that they can be written again with some tensors changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from omni_cpp._native import blocks
from omni_cpp.errors import ModelError

from .config import RESTORE, unreadable
from .plan import Entry, Plan, Typed
from .tensors import PIECE_VALUES, Floats, Shape, Tensor

# What describes the file, and not the model in it.
_CONTAINER_KEYS = ("GGUF.", "split.", "general.alignment")
_READABLE = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K"


@dataclass
class Encoded(Tensor):
    """A tensor in a GGUF file, which can be copied without being decoded."""

    shape: Shape
    path: Path
    type: Type
    offset: int

    def read(self, start: int, stop: int) -> Floats:
        if self.type.name not in _READABLE.split():
            raise ModelError(
                f"{self.path}: has tensors of type {self.type.name}, which is not supported; "
                "use another quantization, such as Q4_K_M"
            )
        skipped = start % GGML_QUANT_SIZES[self.type][0]
        values = blocks.dequantize(self._blocks(start, stop), self.type.value)
        return values[skipped : skipped + stop - start]

    def encoded_pieces(self) -> Iterator[NDArray[np.uint8]]:
        for start in range(0, self.size, PIECE_VALUES):
            yield self._blocks(start, min(start + PIECE_VALUES, self.size))

    def _blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        first, last = start // block_values, -(-stop // block_values)
        count, offset = (last - first) * block_bytes, self.offset + first * block_bytes
        try:
            blocks = np.fromfile(self.path, np.uint8, count, offset=offset)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if blocks.size != count:
            raise ModelError(f"{self.path}: became shorter while it was being read; {RESTORE}")
        return blocks


def read_plan(name: str, splits: Sequence[Path]) -> Plan:
    """One file called `name`, with the keys and tensors of all the splits."""
    plan = Plan(name)
    for path in splits:
        try:
            reader = GGUFReader(path)
            for key, field in reader.fields.items():
                # An empty array says nothing, and GGUFWriter refuses it.
                if not key.startswith(_CONTAINER_KEYS) and (value := field.contents()) != []:
                    plan.keys.setdefault(key, Typed(value, *field.types[:2]))
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, LookupError, OverflowError):
            raise ModelError(f"{path}: is cut off, damaged or not a GGUF file; {RESTORE}") from None
        for each in reader.tensors:
            shape = tuple(int(length) for length in reversed(each.shape))
            stored = Encoded(shape, path, each.tensor_type, int(each.data_offset))
            plan.entries[each.name] = Entry(stored, each.tensor_type)
    return plan
