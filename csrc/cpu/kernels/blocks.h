// Products with quantized panels, where bytes are summed in 32 bits. A group of weights is unpacked
// once, into registers, and then meets every row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/panel_reader.h"

namespace omni::cpu {
namespace {

// Quads [kFirst, kFirst + kCount) of several rows against several vectors of codes. Where one
// instruction takes a quad, the sums advance side by side, so that none waits for its last step.
template <int kBits, int kFirst, int kCount, int kRows>
OMNI_INLINE void dot_rows(Ints (&sums)[kRows][kBlockVectors], const Codes& codes,
                          const ByteGroup* x) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  if constexpr (kRows == 2) {
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      dot_two_rows<kBits, kCount>(sums[0][v], sums[1][v], codes[v] + kFirst, x[0].quads + kFirst,
                                  x[1].quads + kFirst);
    }
    return;
  }
#endif
  constexpr int kStep = kDotStep < kCount ? kDotStep : kCount;
  OMNI_UNROLL
  for (int q = kFirst; q < kFirst + kCount; q += kStep) {
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      OMNI_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        sums[r][v] = dot_quads<kBits, kStep>(sums[r][v], codes[v] + q, x[r].quads + q);
    }
  }
}

// Quads [kFirst, kFirst + kCount) of kRows rows against all the panel's outputs.
template <int kBits, int kFirst, int kCount, int kRows>
OMNI_INLINE void add_products(float* sums, const WeightGroup& weights, const ByteGroup* x) {
  Ints dots[kRows][kBlockVectors];
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const int32_t start = kBits == 6                        ? x[r].plain.offsets[kFirst / 4]
                          : kBits == 8 && !kDotCentresBytes ? x[r].plain.centring
                                                            : 0;
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) dots[r][v] = splat(start);
  }
  dot_rows<kBits, kFirst, kCount>(dots, weights.codes, x);
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r].scale), total = splat(x[r].plain.sum);
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      float* at = sums + r * kBlockWidth + v * kLanes;
      const Floats sum = kBits < 6 ? fma(weights.shift[v], total, load(at)) : load(at);
      store(at,
            fma(to_floats(dots[r][v]), (kFirst ? weights.shift : weights.scale)[v] * scale, sum));
    }
  }
}

// sums: [kRows, kBlockWidth]
template <int kBits, int kRows>
OMNI_INLINE void accumulate(float* sums, const WeightGroup& weights, const ByteGroup* x) {
  add_products<kBits, 0, kBits == 6 ? 4 : 8, kRows>(sums, weights, x);
  if constexpr (kBits == 6) add_products<kBits, 4, 4, kRows>(sums, weights, x);
}

// One row is a plain read of memory, which any store between its loads slows, so the sums and the
// weights keep to registers.
template <DType kType>
[[gnu::noinline]] void multiply_row(const BlockJob& job) {
  Floats sums[kBlockVectors] = {};
  PanelReader<kType> reader(job.panel);
  const ByteGroup* x = static_cast<const ByteGroup*>(job.x);
  for (int index = 0; index < job.groups; ++index, x += job.group_step) {
    WeightGroup weights;
    reader.read(index, weights);
    accumulate<code_bits(kType), 1>(reinterpret_cast<float*>(sums), weights, x);
  }
  for (int v = 0; v < kBlockVectors; ++v) store(job.sums + v * kLanes, sums[v]);
}

template <DType kType>
void multiply_blocks(const BlockJob& job) {
  constexpr int kBits = code_bits(kType);
  if (job.rows == 1 && job.taps == 1) return multiply_row<kType>(job);
  const int rows = job.rows;
  float* const sums = job.sums;
  for (int i = 0; i < rows * kBlockWidth; i += kLanes) store(sums + i, Floats{});
  PanelReader<kType> reader(job.panel);
  const int64_t group_step = job.group_step;
  for (int tap = 0; tap < job.taps; ++tap) {
    const ByteGroup* x = static_cast<const ByteGroup*>(job.x) + tap * job.tap_step;
    for (int index = 0, groups = job.groups; index < groups; ++index, x += group_step) {
      WeightGroup weights;
      reader.read(index, weights);
      int r = 0;
      for (; r + kDotRows <= rows; r += kDotRows)
        accumulate<kBits, kDotRows>(sums + r * kBlockWidth, weights, x + r);
      for (; r < rows; ++r) accumulate<kBits, 1>(sums + r * kBlockWidth, weights, x + r);
    }
  }
}

void blocks(const BlockJob& job) {
  with_block_type(job.dtype, [&]<DType kType>() { multiply_blocks<kType>(job); });
}

}  // namespace
}  // namespace omni::cpu
