// NEON, with or without the dot-product and 8-bit matrix extensions.
#pragma once

#include <arm_neon.h>

#include "cpu/kernels/vectors.h"

namespace omni::cpu {
namespace {

constexpr int kDenseVectors = 4;

OMNI_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
OMNI_INLINE Ints splat(int32_t value) { return vdupq_n_s32(value); }
OMNI_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
OMNI_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
OMNI_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
OMNI_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
OMNI_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
OMNI_INLINE float max_lane(Floats x) { return vmaxvq_f32(x); }

OMNI_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
OMNI_INLINE Floats splat_half(const void* from) {
  return vcvt_f32_f16((float16x4_t)vdup_n_u16(load<uint16_t>(from)));
}
OMNI_INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }

OMNI_INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Floats values = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}
OMNI_INLINE void store_some(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}
OMNI_INLINE Floats load_some_halves(const uint16_t* from, int count) {
  if (count >= kLanes) return load_halves(from);
  uint16_t padded[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) padded[lane] = from[lane];
  return load_halves(padded);
}
OMNI_INLINE Floats load_signed_bytes(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
OMNI_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

constexpr bool kDotCentresBytes = true;
constexpr int kDotStep = 8, kDotRows = 2;
constexpr int kSpanMost = 127, kSpanOffset = 0;

OMNI_INLINE Ints add_quad(Ints sum, Words codes, Ints quad) {
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)quad;
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sum, a, b);
#else
  return vpadalq_s16(sum,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

template <int kBits>
OMNI_INLINE int8x16_t to_signed(Words codes) {
  return (int8x16_t)(kBits == 8 ? codes ^ 0x80808080 : codes);
}

#ifdef __ARM_FEATURE_DOTPROD

template <int kBits, int kCount>
OMNI_INLINE Ints dot_quads(Ints sum, const Words* codes, const int32_t* quads) {
  OMNI_UNROLL
  for (int q = 0; q < kCount; q += 4) {
    const auto inputs = load<int8x16_t>(quads + q);
    sum = vdotq_laneq_s32(sum, to_signed<kBits>(codes[q]), inputs, 0);
    sum = vdotq_laneq_s32(sum, to_signed<kBits>(codes[q + 1]), inputs, 1);
    sum = vdotq_laneq_s32(sum, to_signed<kBits>(codes[q + 2]), inputs, 2);
    sum = vdotq_laneq_s32(sum, to_signed<kBits>(codes[q + 3]), inputs, 3);
  }
  return sum;
}

#else

template <int kBits, int kCount>
OMNI_INLINE Ints dot_quads(Ints sum, const Words* codes, const int32_t* quads) {
  int32x4_t low = {}, high = {};  // two partial sums for each lane
  OMNI_UNROLL
  for (int q = 0; q < kCount; ++q) {
    const int8x16_t weights = to_signed<kBits>(codes[q]), inputs = (int8x16_t)splat(quads[q]);
    low = vpadalq_s16(low, vmull_s8(vget_low_s8(weights), vget_low_s8(inputs)));
    high = vpadalq_s16(high, vmull_high_s8(weights, inputs));
  }
  return sum + vpaddq_s32(low, high);
}

#endif

#ifdef __ARM_FEATURE_MATMUL_INT8

// SMMLA multiplies two rows of eight bytes by two columns of eight.
template <int kBits, int kCount>
OMNI_INLINE void dot_two_rows(Ints& first_sum, Ints& second_sum, const Words* codes,
                              const int32_t* first, const int32_t* second) {
  int32x4_t left = {}, right = {};  // [2 rows, 2 lanes] each
  OMNI_UNROLL
  for (int q = 0; q < kCount; q += 2) {
    const int8x16_t inputs = vcombine_s8(load<int8x8_t>(first + q), load<int8x8_t>(second + q));
    left = vmmlaq_s32(left, inputs, to_signed<kBits>(vzip1q_u32(codes[q], codes[q + 1])));
    right = vmmlaq_s32(right, inputs, to_signed<kBits>(vzip2q_u32(codes[q], codes[q + 1])));
  }
  first_sum += vcombine_s32(vget_low_s32(left), vget_low_s32(right));
  second_sum += vcombine_s32(vget_high_s32(left), vget_high_s32(right));
}

#endif

}  // namespace
}  // namespace omni::cpu
