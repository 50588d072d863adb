// Intel's tile instructions. A tile register holds up to 16 rows of up to 64 bytes, and a thread
// sets their shapes before it uses any. The instructions are spelled out, since GCC's intrinsics do
// not say that they read memory.
#pragma once

#include "cpu/kernels/tile_shapes.h"

namespace omni::cpu {
namespace {

OMNI_INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}
OMNI_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
OMNI_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kTile>
OMNI_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
OMNI_INLINE void save_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[r][n] += x[r][k] . weights[k][n] over the words k. These are quads of signed bytes in `x`
// and of unsigned ones in `weights`, and the sums are 32-bit integers.
template <int kSums, int kX, int kWeights>
OMNI_INLINE void add_tile_quads() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kX), "i"(kWeights));
}
// Likewise for words that are pairs of bfloat16, with sums in float32.
template <int kSums, int kX, int kWeights>
OMNI_INLINE void add_tile_pairs() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kX), "i"(kWeights));
}

}  // namespace
}  // namespace omni::cpu
