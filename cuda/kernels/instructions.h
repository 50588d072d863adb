// Everything that only nvcc understands. emulator/instructions.h has a twin of each.
#pragma once

#include <cstdint>

#define OMNI_DEVICE __device__ __forceinline__
#define OMNI_UNROLL _Pragma("unroll")
// `least_blocks` of it must fit on a multiprocessor, and it may take the registers that this
// leaves. With 0 the compiler chooses, and may spill a little to fit one more.
#define OMNI_BOUNDED_KERNEL(name, Parameters, max_threads, least_blocks, ...) \
  extern "C" __global__ void __launch_bounds__(max_threads, least_blocks)     \
      omni_##name(const __grid_constant__ Parameters parameters) {            \
    __VA_ARGS__(parameters);                                                  \
  }

namespace omni::cuda {

template <typename T>
OMNI_DEVICE T* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

// Marks a pointer that must be to the card's memory.
template <typename T>
OMNI_DEVICE T* in_global(T* pointer) {
  return pointer;
}

// One access of up to 16 bytes, which must be aligned to its size.
template <typename T>
OMNI_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}
template <typename T>
OMNI_DEVICE void store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

OMNI_DEVICE void sync_block() { __syncthreads(); }
OMNI_DEVICE void sync_warp() { __syncwarp(); }

template <typename T>
OMNI_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

OMNI_DEVICE float bits_to_float(uint32_t bits) { return __uint_as_float(bits); }

// Two halves in a word. What is too large for a half becomes the largest.
OMNI_DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

OMNI_DEVICE float widen_half(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

OMNI_DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

OMNI_DEVICE uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sums[16, 8] += a[16, 16] . b[16, 8]
OMNI_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

OMNI_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of halves. Lane 8m + r names row r of matrix m.
OMNI_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

OMNI_DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// 16 bytes from global to shared memory, or zeros unless `present`.
OMNI_DEVICE void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
}

OMNI_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest `kPending`.
template <int kPending>
OMNI_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace omni::cuda
