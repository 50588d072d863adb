// Rounds activations to 8 bits, for products with quantized panels.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

constexpr int kGroupVectors = kGroupValues / kLanes;

// Values from column `start` on, after the activation, and zeros beyond the row's `count`.
template <int kVectors>
OMNI_INLINE void read_values(Floats (&values)[kVectors], const float* x, int start, int count,
                             const auto& activate) {
  if (start + kVectors * kLanes <= count) {
    for (int v = 0, i = start; v < kVectors; ++v, i += kLanes)
      values[v] = activate(load(x + i), i, kLanes);
    return;
  }
  for (int v = 0, i = start; v < kVectors; ++v, i += kLanes)
    values[v] = i < count ? activate(load_some(x + i, count - i), i, count - i) : Floats{};
}

template <int kVectors>
OMNI_INLINE float peak_of(const Floats (&values)[kVectors]) {
  Floats peaks = {};
  OMNI_UNROLL
  for (const Floats each : values) peaks = max(peaks, abs(each));
  return max_lane(peaks);
}

template <int kVectors>
OMNI_INLINE void store_codes(void* to, const Ints (&codes)[kVectors]) {
#ifdef OMNI_SHORT_SUMS
  store(to, pack_bytes(codes));
#else
  OMNI_UNROLL
  for (int v = 0; v < kVectors; ++v) store_bytes(static_cast<int8_t*>(to) + v * kLanes, codes[v]);
#endif
}

// Fills a group's quads, so that `peak` becomes 127, and returns the scale.
OMNI_INLINE float round_values(const Floats* values, float peak, int32_t* quads,
                               Ints (&codes)[kGroupVectors]) {
  const float inverse = peak > 1e-30f ? 127 / peak : 0;
  OMNI_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) codes[v] = round_to_ints(values[v] * inverse);
  store_codes(quads, codes);
  return peak / 127;
}

OMNI_INLINE void round_group(const Floats (&values)[kGroupVectors], ByteGroup& group) {
  Ints codes[kGroupVectors];
  group.scale = round_values(values, peak_of(values), group.quads, codes);
  Floats halves[2] = {};
  OMNI_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) halves[2 * v / kGroupVectors] += to_floats(codes[v]);
  const Floats sums = {sum_lanes(halves[0]), sum_lanes(halves[1])};
  const Ints offsets = round_to_ints(sums * -32);
  group.plain = {.sum = group.scale * (sums[0] + sums[1]),
                 .offsets = {offsets[0], offsets[1]},
                 .centring = 4 * (offsets[0] + offsets[1])};
}

#ifdef OMNI_SHORT_SUMS

// A vector is two quads. Every lane gets the sum of the four values that share its 16-bit sum.
OMNI_INLINE Floats sum_sharers(Floats x) {
  x += swap_lanes<1>(x);
  return x + swap_lanes<4>(x);
}

// What a run's two 16-bit sums start from, to cancel an `offset` in the weights' codes. `codes` is
// the sum of the run's vectors of activations.
OMNI_INLINE int32_t run_start(Ints codes, int offset) {
  const Ints starts = round_to_ints(sum_sharers(to_floats(codes)) * static_cast<float>(-offset));
  return static_cast<uint16_t>(starts[0]) | static_cast<uint32_t>(starts[2]) << 16;
}

// Q8_0 codes are at most 255, and at most 128 from their offset. So the sum of two neighbouring
// products fits 16 bits if the activations' codes add up to at most 128, and that of a run of two
// quads fits if their four magnitudes add up to at most 255. Rounding adds up to a half to each.
OMNI_INLINE void round_with_headroom(const Floats (&values)[kGroupVectors], ByteGroup& group) {
  Floats peaks = {};
  OMNI_UNROLL
  for (const Floats each : values) {
    const Floats pairs = abs(each + swap_lanes<1>(each)) * (127 / 127.9f);
    peaks = max(max(peaks, abs(each)), max(pairs, sum_sharers(abs(each)) * (127 / 253.9f)));
  }
  Ints codes[kGroupVectors];
  group.scale = round_values(values, max_lane(peaks), group.quads, codes);
  OMNI_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) group.starts[v] = run_start(codes[v], 128);
}

OMNI_INLINE void round_to_lengths(const Floats (&values)[kGroupVectors], ByteGroup& group) {
  Floats peaks = {}, squares = {};
  OMNI_UNROLL
  for (int v = 0; v < kGroupVectors; v += 2) {
    const Floats a = values[v], b = values[v + 1];
    const Floats pairs = abs(add_neighbours(a, b)) * (127 / 127.9f);
    peaks = max(max(peaks, pairs), max(abs(a), abs(b)));
    squares = max(squares, sum_sharers(fma(a, a, b * b)));
  }
  peaks = max(peaks, square_root(squares) * (127 / (kLongestInputs - 1.5f)));
  Ints codes[kGroupVectors];
  group.scale = round_values(values, max_lane(peaks), group.quads, codes);
  group.starts[0] = run_start(codes[0] + codes[1], 128);
  group.starts[1] = run_start(codes[2] + codes[3], 128);
}

OMNI_INLINE void round_superblock(const Floats (&values)[8 * kGroupVectors],
                                  SuperblockPiece* pieces, int64_t step) {
  const float peak = peak_of(values);
  auto& summary = pieces[kSummaryPiece * step].summary;
  for (int index = 0; index < 8; ++index) {
    Ints codes[kGroupVectors];
    summary.scale =
        round_values(values + index * kGroupVectors, peak, pieces[index * step].quads, codes);
    const Ints first = codes[0] + codes[1], second = codes[2] + codes[3];
    summary.totals[index] = static_cast<int16_t>(sum_lanes(to_floats(first + second)));
    int32_t* starts = pieces[(kStartsPiece + index / 4) * step].starts[index % 4];
    starts[0] = run_start(first, 32);
    starts[1] = run_start(second, 32);
  }
}

#else

OMNI_INLINE int32_t run_start(Ints codes, int offset) {
  return static_cast<int32_t>(sum_lanes(to_floats(codes))) * -offset;
}

#endif

void quantize([[maybe_unused]] Rounding rounding, const Activation& before, const float* x,
              int count, void* groups, int step) {
  with_activation(before, [=](auto activate) {
#ifdef OMNI_SHORT_SUMS
    if (rounding == Rounding::kSuperblocks) {
      auto* pieces = static_cast<SuperblockPiece*>(groups);
      for (int start = 0; start < count; start += 256, pieces += kSuperblockPieces * step) {
        Floats values[8 * kGroupVectors];
        read_values(values, x, start, count, activate);
        round_superblock(values, pieces, step);
      }
      return;
    }
#endif
    auto* group = static_cast<ByteGroup*>(groups);
    for (int start = 0; start < count; start += kGroupValues, group += step) {
      Floats values[kGroupVectors];
      read_values(values, x, start, count, activate);
#ifdef OMNI_SHORT_SUMS
      if (rounding != Rounding::kGroups) {
        rounding == Rounding::kLengths ? round_to_lengths(values, *group)
                                       : round_with_headroom(values, *group);
        continue;
      }
#endif
      round_group(values, *group);
    }
  });
}

}  // namespace
}  // namespace omni::cpu
