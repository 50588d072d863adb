// Products in 16-bit integers, for CPUs that multiply twice as many of those as of floats.
//
// A sum of products is at most the product of its factors' lengths. So each factor is scaled to a
// length under 2^15, and any number of their products then fit 32 bits.
#pragma once

#include "cpu/kernels/dense.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

// Writes `count` values as pairs of neighbours, in whole vectors, and returns their scale. read(i)
// gives the values from i on, and may read what the pairs overwrite.
OMNI_INLINE float round_to_shorts(const auto& read, int count, void* pairs) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = read(i);
    squares = fma(values, values, squares);
  }
  const float length = __builtin_sqrtf(sum_lanes(squares));
  const Floats inverse = splat(length > 1e-18f ? INT16_MAX / length : 0);
  for (int i = 0; i < count; i += kLanes)
    store_shorts(static_cast<int16_t*>(pairs) + i, round_to_ints(read(i) * inverse));
  return length * (1.0f / INT16_MAX);
}

// As multiply_tile, for words that are pairs of 16-bit integers. A panel's step is two vectors.
template <int kRows, int kVectors>
OMNI_INLINE void multiply_shorts(Ints (&sums)[kRows][kVectors], const void* inputs,
                                 int64_t row_step, int64_t depth_step, const void* panel,
                                 int depth) {
  const auto *x = static_cast<const int32_t*>(inputs), *words = static_cast<const int32_t*>(panel);
  _Pragma("GCC unroll 1") for (int k = 0; k < depth; ++k, x += depth_step, words += 2 * kLanes) {
    Ints lanes[kVectors];
    OMNI_UNROLL
    for (int v = 0; v < kVectors; ++v) lanes[v] = load<Ints>(words + v * kLanes);
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r)
      add_short_dots(sums[r], lanes, splat(load<int32_t>(x + r * row_step)));
  }
}

// `words` has room for the row as floats, and a vector more.
void stage_shorts(const Activation& before, const float* x, int count, float* words) {
  with_activation(before, [=](auto activate) {
    for (int i = 0; i < count; i += kLanes)
      store_some(words + i, activate(load_some(x + i, count - i), i, count - i), count - i);
  });
  const auto read = [=](int i) { return load_some(words + i, count - i); };
  words[(count + 1) / 2] = round_to_shorts(read, count, words);
}

[[gnu::flatten]] void multiply_short_panel(const DenseJob& job) {
  constexpr int kWidth = kDenseVectors * kLanes;
  const int pairs = job.depth - 1;
  __builtin_memset(job.sums, 0, job.rows * kWidth * sizeof(float));
  for (int tap = 0; tap < job.taps; ++tap) {
    const float* panel = static_cast<const float*>(job.panel) + tap * job.depth * kWidth;
    for_each_tile(job.rows, [&]<int kRows>(int first) {
      const float* x = job.x + first * job.row_step + tap * job.tap_step;
      Ints dots[kRows][kDenseVectors] = {};
      multiply_shorts(dots, x, job.row_step, 1, panel, pairs);
      OMNI_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(x[r * job.row_step + pairs]);
        OMNI_UNROLL
        for (int v = 0; v < kDenseVectors; ++v) {
          float* at = job.sums + (first + r) * kWidth + v * kLanes;
          const Floats both = scale * load(panel + pairs * kWidth + v * kLanes);
          store(at, fma(to_floats(dots[r][v]), both, load(at)));
        }
      }
    });
  }
}

}  // namespace
}  // namespace omni::cpu
