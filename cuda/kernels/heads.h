// Reading and writing the rows of a cache, in each of its types.
#pragma once

#include "cuda/kernels/common.h"

namespace omni::cuda {

// Of a Q8_0 block: a half, then a signed byte for each value.
inline constexpr int kByteBlock = 2 + kGroupValues;

OMNI_DEVICE std::byte* head_rows(const CacheLayout& layout, const CacheRow& row, int layer,
                                 int is_value, int head) {
  return in_global(row.cache) + layout.offset(row.capacity, layer, is_value, head);
}

// `column` is a multiple of `kCount`.
template <DType kType, int kCount>
OMNI_DEVICE Vector<float, kCount> read_cached(const std::byte* row, int column) {
  Vector<float, kCount> values;
  if constexpr (kType == DType::kF32) {
    values = load<Vector<float, kCount>>(row + 4 * column);
  } else if constexpr (kType == DType::kF16) {
    const auto halves = load<Vector<uint16_t, kCount>>(row + 2 * column);
    OMNI_UNROLL
    for (int i = 0; i < kCount; ++i) values.at[i] = widen_half(halves.at[i]);
  } else {
    constexpr int kWidth = kCount > 1 ? 2 : 1;  // blocks are aligned to two bytes only
    const std::byte* block = row + column / kGroupValues * kByteBlock;
    const float scale = widen_half(load<uint16_t>(block));
    OMNI_UNROLL
    for (int first = 0; first < kCount; first += kWidth) {
      const auto codes = load<Vector<int8_t, kWidth>>(block + 2 + column % kGroupValues + first);
      OMNI_UNROLL
      for (int i = 0; i < kWidth; ++i) values.at[first + i] = scale * codes.at[i];
    }
  }
  return values;
}

// A whole warp writes 32 neighbouring values, of which those from `size` on are left out.
template <DType kType>
OMNI_DEVICE void write_cached(std::byte* row, int column, int size, float value) {
  if constexpr (kType == DType::kQ8_0) {
    std::byte* block = row + column / kGroupValues * kByteBlock;
    // As on the host, the scale is the least half with which 127 steps reach the peak.
    const float wanted = fminf(warp_max(fabsf(value)) / 127, 65504);
    uint16_t half = pack_halves(wanted, 0);
    if (widen_half(half) < wanted) ++half;
    const float code = half ? rintf(value * (1 / widen_half(half))) : 0;
    if (lane_index() == 0) store(block, half);
    store<int8_t>(block + 2 + lane_index(), fminf(fmaxf(code, -127), 127));
  } else if (column < size) {
    if constexpr (kType == DType::kF32) store<float>(row + 4 * column, value);
    if constexpr (kType == DType::kF16) store<uint16_t>(row + 2 * column, pack_halves(value, 0));
  }
}

}  // namespace omni::cuda
