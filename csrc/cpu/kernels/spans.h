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
constexpr int kStartsWord = kSpanQuads + 1, kMultipliersWord = kStartsWord + kSpanRuns;
constexpr int kSpanInputWords = kMultipliersWord + (kShortSums ? kSpanRuns : 0);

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

#ifdef OMNI_SHORT_SUMS

// In each lane of a run, the size that becomes the code `most` for the values that share its sum.
//
// A 16-bit sum of products is at most the product of its factors' lengths, so neither factor's may
// pass 181, the root of 2^15. And two neighbouring activations must add up to no more than 2^15
// over the weights' largest code. Rounding adds up to a half to each value.
OMNI_INLINE Floats run_reach(const Floats* run, bool is_weight) {
  constexpr float kLongest = 179, kLargestPair = INT16_MAX / (kSpanOffset + kSpanMost) - 0.1f;
  const float most = is_weight ? kSpanMost : 127;
  Floats squares = {}, reach = {};
  OMNI_UNROLL
  for (int v = 0; v < kRunVectors; ++v) {
    const Floats values = run[v];
    squares = fma(values, values, squares);
    reach = max(reach, abs(values));
    if (!is_weight) reach = max(reach, abs(values + swap_lanes<1>(values)) * (most / kLargestPair));
  }
  reach = max(reach, swap_lanes<1>(reach));
  reach = max(reach, swap_lanes<4>(reach));
  return max(reach, square_root(sum_sharers(squares)) * (most / kLongest));
}

// Returns the greatest.
OMNI_INLINE float find_reaches(const Floats (&span)[kSpanVectors], bool is_weight,
                               Floats (&reaches)[kSpanRuns]) {
  OMNI_UNROLL
  for (int run = 0; run < kSpanRuns; ++run)
    reaches[run] = run_reach(span + run * kRunVectors, is_weight);
  return peak_of(reaches);
}

// Widening a sum is a multiplication. So at no cost, each sum's activations get a scale of their
// own, which is a whole multiple of the span's. That keeps them all near the longest length.
OMNI_INLINE float scale_inputs(const Floats (&span)[kSpanVectors], Floats (&inverses)[kSpanRuns],
                               float* words) {
  constexpr float kLargestMultiplier = 1024;
  Floats reaches[kSpanRuns];
  const float step = find_reaches(span, false, reaches) / kLargestMultiplier;
  const float steps = step > 1e-30f ? 1 / step : 0;
  OMNI_UNROLL
  for (int run = 0; run < kSpanRuns; ++run) {
    const Ints multipliers = round_to_ints(reaches[run] * steps) + 1;  // never too small
    store(words + kMultipliersWord + run, multipliers[0] | multipliers[2] << 16);
    inverses[run] = 127 * steps / to_floats(multipliers);
  }
  return step / 127;
}

OMNI_INLINE float weight_reach(const Floats (&span)[kSpanVectors]) {
  Floats reaches[kSpanRuns];
  return find_reaches(span, true, reaches);
}

#else

// Returns the span's scale. `inverses` get what turns each run's values into codes.
OMNI_INLINE float scale_inputs(const Floats (&span)[kSpanVectors], Floats (&inverses)[kSpanRuns],
                               float*) {
  const float peak = peak_of(span);
  inverses[0] = splat(peak > 1e-30f ? 127 / peak : 0);
  return peak / 127;
}

// The size that becomes the code kSpanMost.
OMNI_INLINE float weight_reach(const Floats (&span)[kSpanVectors]) { return peak_of(span); }

#endif

void stage_spans(const Activation& before, const float* x, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanInputWords) {
    Floats span[kSpanVectors], inverses[kSpanRuns];
    with_activation(before, [&](auto activate) { read_values(span, x, start, count, activate); });
    spread(span);
    words[kSpanQuads] = scale_inputs(span, inverses, words);
    OMNI_UNROLL
    for (int run = 0; run < kSpanRuns; ++run) {
      Ints codes[kRunVectors], sums = {};
      OMNI_UNROLL
      for (int v = 0; v < kRunVectors; ++v)
        sums += codes[v] = round_to_ints(span[run * kRunVectors + v] * inverses[run]);
      store_codes(words + run * kSpanRun, codes);
      store(words + kStartsWord + run, run_start(sums, kSpanOffset));
    }
  }
}

void stage_span_weights(const float* row, int count, float* words) {
  for (int start = 0; start < count; start += kSpanValues, words += kSpanWeightWords) {
    Floats span[kSpanVectors];
    read_values(span, row, start, count, [](Floats x, int, int) { return x; });
    spread(span);
    const float reach = weight_reach(span), inverse = reach > 1e-30f ? kSpanMost / reach : 0;
    OMNI_UNROLL
    for (int v = 0; v < kSpanVectors; ++v) {
      const Ints codes = round_to_ints(span[v] * inverse) + kSpanOffset;
      // The shifts make a code of 128 or more the signed byte that has its bits.
      store_bytes(words + v * kLanes / 4, codes << 24 >> 24);
    }
    words[kSpanQuads] = reach / kSpanMost / kSpanValues;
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
        [&](int r) { return word(r, kStartsWord + run); },
        [&](int r, int v, Ints shorts) {
          const Ints dot = dot_shorts(shorts, splat(word(r, kMultipliersWord + run)));
          dots[r][v] = run == 0 ? dot : dots[r][v] + dot;
          keep_in_memory(dots[r][v]);
        });
    panel += kSpanRun * kDenseVectors * kLanes;
  }
#else
  Ints dots[kRows][kDenseVectors];
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    OMNI_UNROLL
    for (Ints& dot : dots[r]) dot = splat(load<int32_t>(x + r * row_step + kStartsWord));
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
