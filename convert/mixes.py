"""Which block format each matrix of a decoder gets: llama.cpp's mixes, under their usual names."""

from __future__ import annotations

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from omni_cpp.errors import Error

# What a row gets that is not a whole number of the wanted type's blocks.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


@dataclass(frozen=True)
class Mix:
    name: str
    base: Type
    output: Type  # of the matrix that gives the logits
    sensitive: Type  # of attn_v and ffn_down in the first and last eighth and every third layer

    @property
    def file_type(self) -> int:
        return int(LlamaFileType[f"MOSTLY_{self.name}"])

    def layer_type(self, matrix: str, layer: int, layers: int) -> Type:
        first, last = layers // 8, 7 * layers // 8
        favoured = layer < first or layer >= last or (layer - first) % 3 == 2
        return self.sensitive if favoured and matrix in ("attn_v", "ffn_down") else self.base


_MIXES = {
    mix.name: mix
    for mix in (
        Mix("F16", Type.F16, Type.F16, Type.F16),
        Mix("Q8_0", Type.Q8_0, Type.Q8_0, Type.Q8_0),
        Mix("Q6_K", Type.Q6_K, Type.Q6_K, Type.Q6_K),
        Mix("Q5_K_M", Type.Q5_K, Type.Q6_K, Type.Q6_K),
        Mix("Q4_K_M", Type.Q4_K, Type.Q6_K, Type.Q6_K),
        Mix("Q4_0", Type.Q4_0, Type.Q6_K, Type.Q4_0),
    )
}
QUANTS = tuple(_MIXES)


def find_mix(quant: str) -> Mix:
    if quant.upper() not in _MIXES:
        raise Error(f"unknown quantization {quant!r}; choose one of {', '.join(QUANTS)}")
    return _MIXES[quant.upper()]


def fitting_type(wanted: Type, row_length: int) -> Type:
    """`wanted`, or the nearest more exact type whose blocks divide the row."""
    while row_length % GGML_QUANT_SIZES[wanted][0]:
        wanted = _FALLBACKS.get(wanted, Type.F16)
    return wanted
