// The widest vectors that this translation unit is compiled for, with the compiler's own operators.
#pragma once

#include <cstdint>
#include <utility>

// The tests define this, with emulations of the instructions, which are not worth optimising.
#ifdef OMNI_EMULATED_LANES
#define OMNI_INLINE inline
#define OMNI_UNROLL
#else
#define OMNI_INLINE [[gnu::always_inline]] inline
#define OMNI_UNROLL _Pragma("GCC unroll 16")
#endif

namespace omni::cpu {
namespace {

#if defined(OMNI_EMULATED_LANES)
constexpr int kLanes = OMNI_EMULATED_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
OMNI_INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename Vector>
OMNI_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

OMNI_INLINE Floats abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
OMNI_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
OMNI_INLINE int smaller(int a, int b) { return a < b ? a : b; }

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
OMNI_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
OMNI_INLINE Ints lane_numbers() { return lane_numbers(EachLane()); }

// Lane i takes lane i ^ kBit.
template <int kBit, int... kLane>
OMNI_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kBit)...);
}
template <int kBit>
OMNI_INLINE Floats swap_lanes(Floats x) {
  return swap_lanes<kBit>(x, EachLane());
}

// The sums of the pairs of lanes of `a`, and then those of `b`.
template <int... kLane>
OMNI_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) +
         __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}
OMNI_INLINE Floats add_neighbours(Floats a, Floats b) { return add_neighbours(a, b, EachLane()); }

}  // namespace
}  // namespace omni::cpu
