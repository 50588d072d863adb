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

using Codes = Words[kBlockVectors][8];

// Quads [kFirst, kFirst + kCount) of several rows against several vectors of codes. Where one
// instruction takes a quad, the sums advance side by side, so that none waits for its last step.
template <int kBits, int kFirst, int kCount, int kRows>
OMNI_INLINE void dot_rows(Ints (&sums)[kRows][kBlockVectors], const Codes& codes,
                          const ByteGroup* x) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  if constexpr (kRows == 2) {
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      dot_two_rows<kBits, kCount>(sums[0][v], sums[1][v], codes[v] + kFirst, x[0].quads + kFirst,
                                  x[1].quads + kFirst);
    }
    return;
  }
#endif
  constexpr int kStep = kDotStep < kCount ? kDotStep : kCount;
  OMNI_UNROLL
  for (int q = kFirst; q < kFirst + kCount; q += kStep) {
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      OMNI_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        sums[r][v] = dot_quads<kBits, kStep>(sums[r][v], codes[v] + q, x[r].quads + q);
    }
  }
}

}  // namespace
}  // namespace omni::cpu
