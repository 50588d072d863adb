// What the two attention kernels share. Both keep a running softmax over blocks of keys.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

constexpr int kMaxHead = 256;
constexpr int kKeyBlock = 48;
constexpr float kMasked = -1e30f;

constexpr int cached_bytes(DType dtype, int values) {
  return values * (dtype == DType::kF32 ? 128 : dtype == DType::kF16 ? 64 : 34) / 32;
}

// kLanes values of a cache, from element `at`, which is a multiple of that.
template <DType kType>
OMNI_INLINE Floats load_cached(const std::byte* rows, uint64_t at) {
  if (kType == DType::kF32) return load(rows + 4 * at);
  if (kType == DType::kF16) return load_halves(rows + 2 * at);
  const std::byte* block = rows + at / 32 * 34;
  return load_signed_bytes(block + 2 + at % 32) * splat_half(block);
}

// Up to kLanes values. Only Q8_0 rows are always whole vectors.
template <DType kType>
OMNI_INLINE Floats load_cached(const std::byte* rows, uint64_t at, int count) {
  if (kType == DType::kF32) return load_some(reinterpret_cast<const float*>(rows) + at, count);
  if (kType == DType::kF16)
    return load_some_halves(reinterpret_cast<const uint16_t*>(rows) + at, count);
  return load_cached<kType>(rows, at);
}

template <typename Call>
OMNI_INLINE void with_cache_type(DType dtype, const Call& call) {
  if (dtype == DType::kF32) return call.template operator()<DType::kF32>();
  if (dtype == DType::kF16) return call.template operator()<DType::kF16>();
  call.template operator()<DType::kQ8_0>();
}

}  // namespace
}  // namespace omni::cpu
