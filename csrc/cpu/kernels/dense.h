// Products with dense panels: a tile of sums stays in registers while its inputs stream past.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace omni::cpu {
namespace {

constexpr int kTileRows = 6;

// sums[r][v] += x[r * row_step + k * depth_step] * panel[k][v] for k < depth, in that order, so a
// row's result does not depend on the tile that it falls in.
template <Dense kFormat, int kRows, int kVectors, bool kFetches = false>
OMNI_INLINE void multiply_tile(Floats (&sums)[kRows][kVectors], const float* x, int64_t row_step,
                               int64_t depth_step, const char* panel, int depth,
                               const std::byte* next = nullptr) {
  constexpr int kVectorBytes = kLanes * (kFormat == Dense::kHalf ? 2 : 4);
  for (int k = 0; k < depth; ++k, x += depth_step, panel += kVectors * kVectorBytes) {
    Floats weights[kVectors];
    OMNI_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const char* from = panel + v * kVectorBytes;
      weights[v] = kFormat == Dense::kHalf ? load_halves(from) : load(from);
    }
    if (kFetches) __builtin_prefetch(next + 64 * k, 0, 2);
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(x[r * row_step]);
      OMNI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = kFormat == Dense::kPairs ? fma_pairs(input, weights[v], sums[r][v])
                                              : fma(input, weights[v], sums[r][v]);
      }
    }
  }
}

template <int kRows, int kVectors>
OMNI_INLINE void store_tile(float* to, const Floats (&sums)[kRows][kVectors]) {
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    OMNI_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + (r * kVectors + v) * kLanes, sums[r][v]);
  }
}

// Calls tile.operator()<rows>(first) over `count` rows. A last tile of one or two rows would leave
// the multipliers waiting, so seven or eight rows make two tiles of three or four.
template <int kMost = kTileRows, typename Tile>
OMNI_INLINE void for_each_tile(int count, const Tile& tile) {
  const int rest = count % kMost;
  const bool evens_out = kMost == 6 && count > kMost && (rest == 1 || rest == 2);
  int first = 0;
  for (const int whole = count - rest - evens_out * kMost; first < whole; first += kMost)
    tile.template operator()<kMost>(first);
  for (int rows = 0; first < count; first += rows) {
    rows = count - first > kMost ? 4 : count - first;
    // clang-format off
    switch (rows) {
      case 1: tile.template operator()<1>(first); break;
      case 2: tile.template operator()<2>(first); break;
      case 3: tile.template operator()<3>(first); break;
      case 4: if constexpr (kMost > 4) tile.template operator()<4>(first); break;
      default: if constexpr (kMost > 5) tile.template operator()<5>(first);
    }
    // clang-format on
  }
}

template <Dense kFormat>
void multiply_dense(const DenseJob& job) {
  constexpr int kStepBytes = kDenseVectors * kLanes * (kFormat == Dense::kHalf ? 2 : 4);
  const int64_t depth = job.depth;
  int lines_left = job.next ? (kStepBytes + 63) / 64 : 0;  // of each step's weights
  const std::byte* next = job.next;
  for_each_tile(job.rows, [&]<int kRows>(int first) {
    Floats sums[kRows][kDenseVectors] = {};
    for (int tap = 0; tap < job.taps; ++tap) {
      const float* x = job.x + first * job.row_step + tap * job.tap_step;
      const char* panel = static_cast<const char*>(job.panel) + tap * depth * kStepBytes;
      if (lines_left > 0) {
        multiply_tile<kFormat, kRows, kDenseVectors, true>(sums, x, job.row_step, 1, panel, depth,
                                                           next);
        next += 64 * depth;
      } else {
        multiply_tile<kFormat>(sums, x, job.row_step, 1, panel, depth);
      }
    }
    --lines_left;
    store_tile(job.sums + first * kDenseVectors * kLanes, sums);
  });
}

void dense(Dense format, const DenseJob& job) {
  if (format == Dense::kFloat) multiply_dense<Dense::kFloat>(job);
  if (format == Dense::kHalf) multiply_dense<Dense::kHalf>(job);
  if constexpr (kHasPairs) {
    if (format == Dense::kPairs) multiply_dense<Dense::kPairs>(job);
  }
}

}  // namespace
}  // namespace omni::cpu
