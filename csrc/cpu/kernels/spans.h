// Products in 8 bits with one scale for a span of 128 values, so that sums stay integers, and in
// registers, for 32 steps.
//
// One outlier would make so wide a scale coarse. Both factors therefore pass through the same
// orthogonal transform first, which keeps their product and spreads each value over its span.
#pragma once

#include "cpu/kernels/dense.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

constexpr int kSpanVectors = kSpanValues / kLanes;

// Without them, the transform would gather a span's mean into one large value.
struct RandomSigns {
  constexpr RandomSigns() {
    constexpr uint64_t kBits[] = {0x243f6a8885a308d3, 0x13198a2e03707344};  // of pi
    for (int i = 0; i < kSpanValues; ++i) values[i] = kBits[i / 64] >> i % 64 & 1 ? -1 : 1;
  }
  float values[kSpanValues] = {};
};
constexpr RandomSigns kSigns;

template <int kBit = 1>
OMNI_INLINE Floats mix_lanes(Floats x) {
  if constexpr (kBit == kLanes) {
    return x;
  } else {
    const Floats signs = to_floats(lane_numbers() & kBit) * (-2.0f / kBit) + 1;
    return mix_lanes<2 * kBit>(fma(x, signs, swap_lanes<kBit>(x)));
  }
}

// Walsh-Hadamard, which lengthens a span by the square root of its size.
OMNI_INLINE void spread(Floats (&span)[kSpanVectors]) {
  OMNI_UNROLL
  for (int v = 0; v < kSpanVectors; ++v)
    span[v] = mix_lanes(span[v] * load(kSigns.values + v * kLanes));
  OMNI_UNROLL
  for (int bit = 1; bit < kSpanVectors; bit *= 2) {
    OMNI_UNROLL
    for (int pair = 0; pair < kSpanVectors / 2; ++pair) {
      const int v = pair + pair / bit * bit;
      const Floats a = span[v], b = span[v + bit];
      span[v] = a + b;
      span[v + bit] = a - b;
    }
  }
}

// Writes the span's quads, and returns its scale. `total` gets the sum of its codes.
OMNI_INLINE float round_span(Floats (&span)[kSpanVectors], float most, int offset, float* quads,
                             float& total) {
  spread(span);
  Floats peaks = {};
  Ints sums = {};
  OMNI_UNROLL
  for (const Floats values : span) peaks = max(peaks, abs(values));
  const float peak = max_lane(peaks), inverse = peak > 1e-30f ? most / peak : 0;
  OMNI_UNROLL
  for (int v = 0; v < kSpanVectors; ++v) {
    const Ints codes = round_to_ints(span[v] * inverse);
    // As a signed byte, an offset of 128 is one of -128.
    store_bytes(quads + v * kLanes / 4, (codes + offset) << 24 >> 24);
    sums += codes;
  }
  total = sum_lanes(to_floats(sums));
  return peak / most;
}

template <typename Activate>
OMNI_INLINE void read_span(Floats (&span)[kSpanVectors], const float* x, int start, int count,
                           const Activate& activate) {
  for (int v = 0, i = start; v < kSpanVectors; ++v, i += kLanes) {
    span[v] = i < count ? activate(load_some(x + i, count - i), i, count - i) : Floats{};
  }
}

void stage_spans(const Activation& before, const float* x, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanInputWords) {
    Floats span[kSpanVectors] = {};
    float total;
    with_activation(before, [&](auto activate) { read_span(span, x, start, count, activate); });
    words[kSpanQuads] = round_span(span, 127, 0, words, total);
    store(words + kSpanQuads + 1, static_cast<int32_t>(total) * -kSpanOffset);
  }
}

void stage_span_weights(const float* row, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanWeightWords) {
    Floats span[kSpanVectors];
    float total;
    read_span(span, row, start, count, [](Floats x, int, int) { return x; });
    words[kSpanQuads] = round_span(span, kSpanMost, kSpanOffset, words, total) / kSpanValues;
  }
}

// sums: [kRows, kDenseVectors], which it adds to.
template <int kRows>
OMNI_INLINE void multiply_span(float* sums, const float* x, int64_t row_step, const float* panel) {
  Ints dots[kRows][kDenseVectors];
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    OMNI_UNROLL
    for (Ints& dot : dots[r]) dot = splat(load<int32_t>(x + r * row_step + kSpanQuads + 1));
  }
  _Pragma("GCC unroll 1") for (int q = 0; q < kSpanQuads; ++q, panel += kDenseVectors * kLanes) {
    Words codes[kDenseVectors];
    OMNI_UNROLL
    for (int v = 0; v < kDenseVectors; ++v) codes[v] = load<Words>(panel + v * kLanes);
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints quad = splat(load<int32_t>(x + r * row_step + q));
      OMNI_UNROLL
      for (int v = 0; v < kDenseVectors; ++v) dots[r][v] = add_quad(dots[r][v], codes[v], quad);
    }
  }
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r * row_step + kSpanQuads]);
    OMNI_UNROLL
    for (int v = 0; v < kDenseVectors; ++v, sums += kLanes) {
      store(sums, fma(to_floats(dots[r][v]), scale * load(panel + v * kLanes), load(sums)));
    }
  }
}

void multiply_spans(const DenseJob& job) {
  constexpr int kWidth = kDenseVectors * kLanes, kSpanBytes = 4 * kSpanWeightWords * kWidth;
  const int spans = job.depth / kSpanInputWords;
  const int64_t row_step = job.row_step;
  // The next panel is fetched evenly over this one's tiles.
  const int lines = job.next ? kSpanBytes / 64 / ((job.rows + kTileRows - 1) / kTileRows) + 1 : 0;
  const std::byte* next = job.next;
  for (int i = 0; i < job.rows * kWidth; i += kLanes) store(job.sums + i, Floats{});
  for_each_tile(job.rows, [&]<int kRows>(int first) {
    const float* x = job.x + first * row_step;
    const float* panel = static_cast<const float*>(job.panel);
    float* sums = job.sums + first * kWidth;
    for (int span = 0; span < spans; ++span, x += kSpanInputWords, panel += kSpanBytes / 4) {
      for (int line = 0; line < lines; ++line, next += 64) __builtin_prefetch(next, 0, 2);
      multiply_span<kRows>(sums, x, row_step, panel);
    }
  });
}

}  // namespace
}  // namespace omni::cpu
