// Reading the GGUF block formats.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"

namespace omni {

inline constexpr int kGroupValues = 32;

// A quantized block with its fields spread out. A group is 32 values.
struct Block {
  // Unsigned; formats without a minimum subtract code_offset(dtype).
  alignas(16) uint8_t codes[256];
  uint16_t scale;    // F16
  uint16_t minimum;  // F16, or zero
  // For each group of a K-quant. Q4_K and Q5_K: the factors of `scale` and of `minimum`.
  // Q6_K: the signed factors of `scale` for the group's two halves.
  uint8_t first[8];
  uint8_t second[8];
};

constexpr int code_bits(DType dtype) {
  switch (dtype) {
    case DType::kQ8_0:
      return 8;
    case DType::kQ6_K:
      return 6;
    case DType::kQ5_0:
    case DType::kQ5_1:
    case DType::kQ5_K:
      return 5;
    default:
      return 4;
  }
}

constexpr bool is_k_quant(DType dtype) {
  return dtype == DType::kQ4_K || dtype == DType::kQ5_K || dtype == DType::kQ6_K;
}

constexpr int code_offset(DType dtype) {
  const bool has_minimum = dtype == DType::kQ4_1 || dtype == DType::kQ5_1 ||
                           dtype == DType::kQ4_K || dtype == DType::kQ5_K;
  return has_minimum ? 0 : 1 << (code_bits(dtype) - 1);
}

void unpack_block(DType dtype, const std::byte* stored, Block& block);

// Any type, quantized or not. `values` must be whole blocks.
void dequantize(DType dtype, const std::byte* stored, std::span<float> values);

}  // namespace omni
