// Loops that do nothing but read, or nothing but multiply.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace omni::cpu {
namespace {

// Several streams at once keep more of the memory's banks busy than one does.
int32_t read_memory(const std::byte* data, size_t bytes) {
  constexpr int kStreams = 4;
  Ints seen = {};
  for (size_t at = 0; at < bytes / kStreams; at += 64) {
    OMNI_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = data + stream * (bytes / kStreams) + at;
      __builtin_prefetch(line + 2048);
      seen |= load<Ints>(line);
    }
  }
  return seen[0];
}

template <typename Vector, typename Step>
OMNI_INLINE double repeat(int rounds, int operations, const Step& step) {
  constexpr int kChains = 12;    // enough independent sums to hide the latency
  volatile int32_t unknown = 0;  // keeps the compiler from merging or dropping them
  Vector sums[kChains];
  for (Vector& sum : sums) sum = (Vector)splat(int32_t{unknown});
  for (int round = 0; round < rounds; ++round) {
    OMNI_UNROLL
    for (Vector& sum : sums) sum = step(sum);
  }
  for (const Vector& sum : sums) unknown = ((Ints)sum)[0];
  return 1.0 * rounds * kChains * kLanes * operations;
}

double multiply_registers(Tolerance width, int rounds) {
  if (width == Tolerance::kEightBits) {
    constexpr int32_t kQuads[4] = {1, 2, 3, 4};
    return repeat<Ints>(rounds, 4 * 8, [&](Ints sum) {
      const Words codes[4] = {(Words)sum, (Words)sum, (Words)sum, (Words)sum};
      return dot_quads<5, 4>(sum, codes, kQuads);
    });
  }
  if (kHasPairs && width == Tolerance::kSixteenBits) {
    return repeat<Floats>(rounds, 4, [](Floats sum) { return fma_pairs(sum, sum, sum); });
  }
#ifdef OMNI_SHORT_SUMS
  if (width == Tolerance::kSixteenBits)
    return repeat<Ints>(rounds, 4, [](Ints sum) { return sum + dot_shorts(sum, sum); });
#endif
  return repeat<Floats>(rounds, 2, [](Floats sum) { return fma(sum, sum, sum); });
}

}  // namespace
}  // namespace omni::cpu
