// What the compiler's vector operators cannot say, for the instruction set in use.
//
// dot_quads<kBits, kCount>(sum, codes, quads) adds, in each lane, the products of kCount quads of
// unsigned kBits-bit codes with quads of signed bytes. If kDotCentresBytes, 8-bit codes are taken
// less 128. It is best called for kDotStep quads at a time, on kDotRows rows in turn.
//
// add_quad(sum, codes, quad) does one such step for the weights of spans.h, whose codes are at most
// kSpanMost from kSpanOffset.
#pragma once

#include "cpu/kernels.h"

#if defined(OMNI_EMULATED_LANES)
#elif defined(__aarch64__)
#include "cpu/kernels/simd_neon.h"
#else
#include "cpu/kernels/simd_x86.h"
#endif

namespace omni::cpu {
namespace {

#if !defined(__AVX512BF16__) && !defined(OMNI_EMULATED_LANES)
// Declared for the discarded branches of templates, and never called.
constexpr bool kHasPairs = false;
OMNI_INLINE Floats to_pairs(Floats, Floats) { __builtin_unreachable(); }
OMNI_INLINE Floats zip_pairs(Floats, Floats) { __builtin_unreachable(); }
OMNI_INLINE Floats fma_pairs(Floats, Floats, Floats) { __builtin_unreachable(); }
#endif

#ifdef OMNI_SHORT_SUMS
constexpr bool kShortSums = true;
#else
constexpr bool kShortSums = false;
#endif

}  // namespace
}  // namespace omni::cpu
