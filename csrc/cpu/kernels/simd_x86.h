// AVX2 and AVX-512, with or without VNNI and BF16.
#pragma once

// GCC 12 takes the intrinsics' deliberately undefined operands for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/kernels/vectors.h"

namespace omni::cpu {
namespace {

#ifdef __AVX512F__
constexpr int kDenseVectors = 4;  // six rows of them leave 8 of 32 registers free
#define OMNI_X86(name) _mm512_##name
using Native = __m512i;
using HalfNative = __m256i;
#else
constexpr int kDenseVectors = 2;
#define OMNI_X86(name) _mm256_##name
using Native = __m256i;
using HalfNative = __m128i;
#endif

using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));

OMNI_INLINE Floats splat(float value) { return OMNI_X86(set1_ps)(value); }
OMNI_INLINE Ints splat(int32_t value) { return (Ints)OMNI_X86(set1_epi32)(value); }
OMNI_INLINE Floats fma(Floats a, Floats b, Floats c) { return OMNI_X86(fmadd_ps)(a, b, c); }
OMNI_INLINE Floats max(Floats a, Floats b) { return OMNI_X86(max_ps)(a, b); }
OMNI_INLINE Floats min(Floats a, Floats b) { return OMNI_X86(min_ps)(a, b); }
OMNI_INLINE Ints round_to_ints(Floats x) { return (Ints)OMNI_X86(cvtps_epi32)(x); }

OMNI_INLINE Floats load_halves(const void* from) {
  return OMNI_X86(cvtph_ps)(load<HalfNative>(from));
}
OMNI_INLINE Floats splat_half(const void* from) {
  return OMNI_X86(cvtph_ps)((HalfNative)(Shorts{} + load<int16_t>(from)));
}
OMNI_INLINE void store_halves(void* to, Floats x) {
  store(to, OMNI_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVX512F__

// The first `count` lanes, which may be all of them or more. The others read as zero.
OMNI_INLINE __mmask16 first_lanes(int count) { return (1u << smaller(count, kLanes)) - 1; }
OMNI_INLINE Floats load_some(const float* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
OMNI_INLINE void store_some(float* to, Floats x, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
OMNI_INLINE Floats load_some_halves(const uint16_t* from, int count) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}
OMNI_INLINE Floats load_signed_bytes(const void* from) {
  return to_floats((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
OMNI_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8((Native)x)); }
OMNI_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
OMNI_INLINE float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }

#else

OMNI_INLINE Native first_lanes(int count) { return (Native)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }
OMNI_INLINE Floats load_some(const float* from, int count) {
  return count >= kLanes ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}
OMNI_INLINE void store_some(float* to, Floats x, int count) {
  count >= kLanes ? store(to, x) : _mm256_maskstore_ps(to, first_lanes(count), x);
}
OMNI_INLINE Floats load_some_halves(const uint16_t* from, int count) {
  if (count >= kLanes) return load_halves(from);
  uint16_t padded[kLanes] = {};
  __builtin_memcpy(padded, from, 2 * count);
  return load_halves(padded);
}
OMNI_INLINE Floats load_signed_bytes(const void* from) {
  return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
OMNI_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((Native)x), _mm256_extracti128_si256((Native)x, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
OMNI_INLINE float sum_lanes(Floats x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
OMNI_INLINE float max_lane(Floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}

#endif

#ifdef __AVX512BF16__

constexpr bool kHasPairs = true;
// 2 * kLanes consecutive values as bfloat16.
OMNI_INLINE Floats to_pairs(Floats first, Floats second) {
  return (Floats)_mm512_cvtne2ps_pbh(second, first);
}
// Lane i pairs low[i] with high[i].
OMNI_INLINE Floats zip_pairs(Floats low, Floats high) {
  const Ints order =
      Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
  return (Floats)_mm512_permutexvar_epi16((Native)order, (Native)to_pairs(low, high));
}
OMNI_INLINE Floats fma_pairs(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr bool kDotCentresBytes = false;
constexpr int kDotStep = 1, kDotRows = 4;
constexpr int kSpanMost = 127, kSpanOffset = 128;

OMNI_INLINE Ints add_quad(Ints sum, Words codes, Ints quad) {
#ifdef __AVX512VNNI__
  return (Ints)_mm512_dpbusd_epi32((Native)sum, (Native)codes, (Native)quad);
#else
  return (Ints)_mm256_dpbusd_avx_epi32((Native)sum, (Native)codes, (Native)quad);
#endif
}

template <int kBits, int kCount>
OMNI_INLINE Ints dot_quads(Ints sum, const Words* codes, const int32_t* quads) {
  OMNI_UNROLL
  for (int q = 0; q < kCount; ++q) sum = add_quad(sum, codes[q], splat(quads[q]));
  return sum;
}

#else

// Without VNNI, one instruction multiplies bytes and adds pairs of the products into 16 bits, and a
// second widens those. The kernels put off the second for as long as the sums are sure to fit.
#define OMNI_SHORT_SUMS

constexpr int kSpanMost = 111, kSpanOffset = 111;

OMNI_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

// For an array that is better read again from the first cache than held in registers.
template <typename Array>
OMNI_INLINE void keep_in_memory(Array& values) {
  asm volatile("" : "+m"(values));
}

// Finishes a sum here. Left free, the compiler puts off a tile's additions and spills their terms.
OMNI_INLINE void keep_in_register(Ints& sum) { asm volatile("" : "+x"(sum)); }
// Hides where a pointer came from, so that addresses near it are offsets from its register, and
// what is read through it is read afresh.
template <typename T>
OMNI_INLINE void keep_in_register(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// In each lane, the sum of the products of two pairs of signed 16-bit numbers.
OMNI_INLINE Ints dot_shorts(Ints a, Ints b) {
  return (Ints)_mm256_madd_epi16((Native)a, (Native)b);
}
OMNI_INLINE Ints widen(Ints shorts) { return dot_shorts(shorts, splat(0x10001)); }

// The same for a row of a tile, spelled out for the reason that dot_run gives.
OMNI_INLINE void add_short_dots(Ints (&sums)[2], const Ints (&lanes)[2], Ints pair) {
  Ints product;
  asm("vpmaddwd %2, %4, %3\n vpmaddwd %2, %5, %2\n vpaddd %3, %0, %0\n vpaddd %2, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "+x"(pair), "=&x"(product)
      : "x"(lanes[0]), "x"(lanes[1]));
}
OMNI_INLINE void add_short_dots(Ints (&sums)[1], const Ints (&lanes)[1], Ints pair) {
  keep_in_register(sums[0] += dot_shorts(lanes[0], pair));
}

// Packing works within each half of a vector, so the quads come out interleaved.
OMNI_INLINE Ints pack_bytes(const Ints (&x)[4]) {
  const Native bytes = _mm256_packs_epi16(_mm256_packs_epi32((Native)x[0], (Native)x[1]),
                                          _mm256_packs_epi32((Native)x[2], (Native)x[3]));
  return (Ints)_mm256_permutevar8x32_epi32(bytes, (Native)Ints{0, 4, 1, 5, 2, 6, 3, 7});
}

OMNI_INLINE void store_shorts(void* to, Ints x) {
  store(to,
        _mm_packs_epi32(_mm256_castsi256_si128((Native)x), _mm256_extracti128_si256((Native)x, 1)));
}
// Lane i pairs low[i] with high[i], as 16-bit numbers.
OMNI_INLINE Ints zip_shorts(Ints low, Ints high) {
  return (Ints)_mm256_blend_epi16((Native)low, (Native)((Words)high << 16), 0xaa);
}

// Lane i pairs the signed bytes low[i] and high[i], as 16-bit numbers.
OMNI_INLINE Ints zip_bytes(const void* low, const void* high) {
  return (Ints)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(_mm_loadu_si64(low), _mm_loadu_si64(high)));
}

// A run of kCount quads, for a tile of rows against two vectors of outputs. Each lane has two
// 16-bit sums: one for the first two bytes of every quad, and one for the last two. They wrap
// around, so only their final values must fit, and each sum of two neighbouring products.
//
// With kStarts, a row's sums begin at start_at(row). They end in finish(row, vector, sums).
// The instructions are spelled out, since given intrinsics the compiler regroups and spills them.
template <int kCount, int kRows, bool kStarts>
OMNI_INLINE void dot_run(const auto& codes_at, const auto& quad_at, const auto& start_at,
                         const auto& finish) {
  Ints sums[kRows][2];
  OMNI_UNROLL
  for (int q = 0; q < kCount; ++q) {
    const Words first = codes_at(q, 0), second = codes_at(q, 1);
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Ints products[2];
      asm volatile("vpmaddubsw %2, %3, %0\n vpmaddubsw %2, %4, %1"
                   : "=&x"(products[0]), "=x"(products[1])
                   : "x"(splat(quad_at(r, q))), "x"(first), "x"(second));
      const Ints start = splat(kStarts && q == 0 ? start_at(r) : 0);
      OMNI_UNROLL
      for (int v = 0; v < 2; ++v) {
        if (q > 0) asm volatile("vpaddw %1, %0, %0" : "+x"(sums[r][v]) : "x"(products[v]));
        if (q == 0) sums[r][v] = products[v];
        if (q == 0 && kStarts) asm volatile("vpaddw %1, %0, %0" : "+x"(sums[r][v]) : "x"(start));
      }
      if (q == kCount - 1) finish(r, 0, sums[r][0]), finish(r, 1, sums[r][1]);
    }
  }
}

template <int kBits, int kCount>
OMNI_INLINE Ints dot_quads(Ints sum, const Words* codes, const int32_t* quads) {
  static_assert(kCount <= 128 >> kBits, "the sums must fit 16 bits");
  Native shorts = {};
  OMNI_UNROLL
  for (int q = 0; q < kCount; ++q) {
    shorts =
        _mm256_add_epi16(shorts, _mm256_maddubs_epi16((Native)codes[q], (Native)splat(quads[q])));
  }
  return sum + widen((Ints)shorts);
}

#endif

}  // namespace
}  // namespace omni::cpu
