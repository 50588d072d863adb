// What the compiler's vector operators cannot say, for the instruction set in use.
//
// dot_quads<kBits, kCount>(sum, codes, quads) adds, in each lane, the products of kCount quads of
// unsigned kBits-bit codes with quads of signed bytes. If kDotCentresBytes, 8-bit codes are taken
// less 128.
#pragma once

#ifdef __aarch64__
#include "cpu/kernels/simd_neon.h"
#else
#include "cpu/kernels/simd_x86.h"
#endif

namespace omni::cpu {
namespace {

#ifndef __AVX512BF16__
// Declared for the discarded branches of templates, and never called.
constexpr bool kHasPairs = false;
OMNI_INLINE Floats to_pairs(Floats, Floats) { __builtin_unreachable(); }
OMNI_INLINE Floats zip_pairs(Floats, Floats) { __builtin_unreachable(); }
OMNI_INLINE Floats fma_pairs(Floats, Floats, Floats) { __builtin_unreachable(); }
#endif

#ifndef __ARM_FEATURE_MATMUL_INT8
constexpr int kDotRows = 1;
// dot_quads for kRows rows of activations.
template <int kBits, int kCount, int kRows>
OMNI_INLINE void dot_rows(Ints (&sums)[kRows], const Words* codes,
                          const int32_t* const (&quads)[kRows]) {
  sums[0] = dot_quads<kBits, kCount>(sums[0], codes, quads[0]);
}
#endif

}  // namespace
}  // namespace omni::cpu
