// Products in 8 bits with one scale for a span of 128 values, so that sums stay integers, and in
// registers, for 32 steps.
//
// One outlier would make so wide a scale coarse. Both factors therefore pass through the same
// orthogonal transform first, which keeps their product and spreads each value over its span.
#pragma once

#include "cpu/kernels/dense.h"
#include "cpu/kernels/quantize.h"

namespace omni::cpu {
namespace {

constexpr int kSpanVectors = kSpanValues / kLanes;
constexpr int kSpanRun = kShortSums ? 8 : kSpanQuads;  // quads that are summed before widening
constexpr int kSpanRuns = kSpanQuads / kSpanRun, kRunVectors = kSpanVectors / kSpanRuns;
constexpr int kSpanInputWords = kSpanQuads + 1 + kSpanRuns;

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

// The size that becomes the code `most`. With 32-bit sums, that is the span's peak.
//
// A 16-bit sum of products is at most the product of its factors' lengths, so neither factor's may
// pass 181, the root of 2^15. And two neighbouring activations must add up to no more than 2^15
// over the weights' largest code. Rounding adds up to a half to each value.
OMNI_INLINE float span_reach(const Floats (&span)[kSpanVectors], [[maybe_unused]] float most,
                             [[maybe_unused]] bool is_weight) {
  const float peak = peak_of(span);
#ifdef OMNI_SHORT_SUMS
  constexpr float kLongest = 179, kLargestPair = INT16_MAX / (kSpanOffset + kSpanMost) - 0.1f;
  const float unit = peak > 1e-30f ? 1 / peak : 0;  // keeps the squares in range
  Floats lengths = {}, pairs = {};
  OMNI_UNROLL
  for (int first = 0; first < kSpanVectors; first += kRunVectors) {
    Floats squares = {};
    OMNI_UNROLL
    for (int v = first; v < first + kRunVectors; ++v) {
      const Floats values = span[v] * unit;
      squares = fma(values, values, squares);
      if (!is_weight) pairs = max(pairs, abs(values + swap_lanes<1>(values)));
    }
    lengths = max(lengths, sum_sharers(squares));
  }
  const Floats limits = {1, __builtin_sqrtf(max_lane(lengths)) * (most / kLongest),
                         max_lane(pairs) * (most / kLargestPair)};
  return peak * max_lane(limits);
#else
  return peak;
#endif
}

// Writes the span's quads, and returns its scale. `sums` gets the sum of each run's codes.
OMNI_INLINE float round_span(Floats (&span)[kSpanVectors], bool is_weight, float* quads,
                             Ints (&sums)[kSpanRuns]) {
  const float most = is_weight ? kSpanMost : 127;
  spread(span);
  const float reach = span_reach(span, most, is_weight);
  const float inverse = reach > 1e-30f ? most / reach : 0;
  OMNI_UNROLL
  for (int v = 0; v < kSpanVectors; ++v) {
    const Ints codes = round_to_ints(span[v] * inverse);
    // The shifts make a code of 128 or more the signed byte that has its bits.
    store_bytes(quads + v * kLanes / 4, is_weight ? (codes + kSpanOffset) << 24 >> 24 : codes);
    sums[v / kRunVectors] += codes;
  }
  return reach / most;
}

void stage_spans(const Activation& before, const float* x, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanInputWords) {
    Floats span[kSpanVectors] = {};
    Ints sums[kSpanRuns] = {};
    with_activation(before, [&](auto activate) { read_values(span, x, start, count, activate); });
    words[kSpanQuads] = round_span(span, false, words, sums);
    OMNI_UNROLL
    for (int run = 0; run < kSpanRuns; ++run)
      store(words + kSpanQuads + 1 + run, run_start(sums[run], kSpanOffset));
  }
}

void stage_span_weights(const float* row, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanWeightWords) {
    Floats span[kSpanVectors];
    Ints sums[kSpanRuns] = {};
    read_values(span, row, start, count, [](Floats x, int, int) { return x; });
    words[kSpanQuads] = round_span(span, true, words, sums) / kSpanValues;
  }
}

// sums: [kRows, kDenseVectors], which it adds to.
template <int kRows>
OMNI_INLINE void multiply_span(float* sums, const float* x, int64_t row_step, const float* panel) {
#ifdef OMNI_SHORT_SUMS
  Ints dots[kRows][kDenseVectors];
  const float* rows[kRows];
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) keep_in_register(rows[r] = x + r * row_step);
  const auto word = [&](int r, int index) { return load<int32_t>(rows[r] + index); };
  OMNI_UNROLL
  for (int run = 0; run < kSpanRuns; ++run) {
    dot_run<kSpanRun, kRows, true>(
        [&](int q, int v) { return load<Words>(panel + (q * kDenseVectors + v) * kLanes); },
        [&](int r, int q) { return word(r, run * kSpanRun + q); },
        [&](int r) { return word(r, kSpanQuads + 1 + run); },
        [&](int r, int v, Ints shorts) {
          dots[r][v] = run == 0 ? widen(shorts) : dots[r][v] + widen(shorts);
          keep_in_memory(dots[r][v]);
        });
    panel += kSpanRun * kDenseVectors * kLanes;
  }
#else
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
#endif
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r * row_step + kSpanQuads]);
    OMNI_UNROLL
    for (int v = 0; v < kDenseVectors; ++v, sums += kLanes) {
      store(sums, fma(to_floats(dots[r][v]), scale * load(panel + v * kLanes), load(sums)));
    }
  }
}

[[gnu::flatten]] void multiply_spans(const DenseJob& job) {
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
