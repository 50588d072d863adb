// What kernels/simd_x86.h and kernels/amx.h give on a CPU with AVX-512 and AMX, in plain C++ that
// follows Intel's descriptions of the instructions. A tile that is misused ends the test, as the
// hardware's fault would.
#pragma once

#define OMNI_EMULATED_LANES 16

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include "base/dtype.h"
#include "cpu/kernels/tile_shapes.h"

namespace omni::cpu {
namespace {

constexpr int kDenseVectors = 4;
constexpr bool kHasPairs = true, kDotCentresBytes = false;
constexpr int kDotStep = 1, kDotRows = 4;
constexpr int kSpanMost = 127, kSpanOffset = 128;

template <typename Vector = Floats>
Vector each_lane(const auto& value_of) {
  Vector values;
  for (int i = 0; i < kLanes; ++i) values[i] = value_of(i);
  return values;
}

template <typename T>
T item(const void* from, int index) {
  return load<T>(static_cast<const T*>(from) + index);
}

// clang-format off
Floats splat(float value) { return each_lane([&](int) { return value; }); }
Ints splat(int32_t value) { return Ints{} + value; }
Floats fma(Floats a, Floats b, Floats c) { return each_lane([&](int i) { return std::fma(a[i], b[i], c[i]); }); }
Floats max(Floats a, Floats b) { return a > b ? a : b; }
Floats min(Floats a, Floats b) { return a < b ? a : b; }
Ints round_to_ints(Floats x) { return each_lane<Ints>([&](int i) { return std::lrint(x[i]); }); }
// clang-format on

Floats load_some(const float* from, int count) {
  return each_lane([&](int i) { return i < count ? from[i] : 0; });
}
void store_some(float* to, Floats x, int count) { std::memcpy(to, &x, 4 * smaller(count, kLanes)); }
Floats load_some_halves(const void* from, int count) {
  return each_lane([&](int i) { return i < count ? half_to_float(item<uint16_t>(from, i)) : 0; });
}
Floats load_halves(const void* from) { return load_some_halves(from, kLanes); }
Floats splat_half(const void* from) { return splat(half_to_float(load<uint16_t>(from))); }
void store_halves(uint16_t* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) to[i] = float_to_half(x[i]);
}
Floats load_signed_bytes(const void* from) {
  return each_lane([&](int i) { return item<int8_t>(from, i); });
}
void store_bytes(void* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(to)[i] = static_cast<int8_t>(x[i]);
}
float sum_lanes(Floats x) {
  for (int i = 1; i < kLanes; ++i) x[0] += x[i];
  return x[0];
}
float max_lane(Floats x) {
  for (int i = 1; i < kLanes; ++i) x[0] = std::max(x[0], x[i]);
  return x[0];
}

uint32_t pair_of(float low, float high) {
  return float_to_bfloat(low) | uint32_t{float_to_bfloat(high)} << 16;
}
Floats to_pairs(Floats first, Floats second) {
  const Floats both[] = {first, second};
  return (Floats)each_lane<Words>(
      [&](int i) { return pair_of(item<float>(both, 2 * i), item<float>(both, 2 * i + 1)); });
}
Floats zip_pairs(Floats low, Floats high) {
  return (Floats)each_lane<Words>([&](int i) { return pair_of(low[i], high[i]); });
}
Floats fma_pairs(Floats a, Floats b, Floats c) {
  const auto high = [](Floats x) { return (Floats)((Words)x & 0xffff0000); };
  const auto low = [](Floats x) { return (Floats)((Words)x << 16); };
  return c + high(a) * high(b) + low(a) * low(b);
}

Ints add_quad(Ints sum, Words codes, Ints quad) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (Ints)(codes >> shift & 255) * ((Ints)((Words)quad << (24 - shift)) >> 24);
  return sum;
}
template <int kBits, int kCount>
Ints dot_quads(Ints sum, const Words* codes, const int32_t* quads) {
  for (int q = 0; q < kCount; ++q) sum = add_quad(sum, codes[q], splat(quads[q]));
  return sum;
}

struct Tile {
  int rows = 0, row_bytes = 0;
  Words data[kMostTileRows] = {};
};
thread_local Tile tiles[8];

void require(bool holds, const char* rule) {
  if (holds) return;
  std::cerr << "AMX would fault: " << rule << std::endl;
  std::abort();
}

Tile& configured(int index) {
  require(index < 8 && tiles[index].rows > 0, "a tile is used without a shape");
  require(tiles[index].row_bytes % 4 == 0, "a tile's rows are not whole words");
  return tiles[index];
}

void configure_tiles(const TileShapes& shapes) {
  require(shapes.palette == 1 && std::ranges::max(shapes.reserved) == 0, "the header is wrong");
  for (int index = 0; index < 16; ++index) {
    const int rows = shapes.rows[index], row_bytes = shapes.row_bytes[index];
    require(rows <= (index < 8 ? 16 : 0) && row_bytes <= 64, "a tile is too large");
    require((rows == 0) == (row_bytes == 0), "a tile has rows or columns alone");
    if (index < 8) tiles[index] = {rows, row_bytes};
  }
}
void release_tiles() { std::ranges::fill(tiles, Tile{}); }

template <int kTile>
void zero_tile() {
  std::memset(configured(kTile).data, 0, sizeof tiles[kTile].data);
}
template <int kTile>
void load_tile(const void* from, int64_t stride) {
  zero_tile<kTile>();
  Tile& tile = tiles[kTile];
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(&tile.data[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
}
template <int kTile>
void save_tile(void* to, int64_t stride) {
  const Tile& tile = configured(kTile);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(static_cast<char*>(to) + r * stride, &tile.data[r], tile.row_bytes);
}

template <int kSums, int kX, int kWeights>
void multiply_tiles(Words (*add)(Words sums, Words x, Words weights)) {
  static_assert(kSums != kX && kSums != kWeights && kX != kWeights);
  Tile &sums = configured(kSums), &x = configured(kX), &weights = configured(kWeights);
  require(
      sums.rows == x.rows && x.row_bytes == 4 * weights.rows && sums.row_bytes == weights.row_bytes,
      "the shapes of a product do not fit");
  for (int r = 0; r < sums.rows; ++r) {
    for (int k = 0; k < weights.rows; ++k)
      sums.data[r] = add(sums.data[r], Words{} + x.data[r][k], weights.data[k]);
  }
}
template <int kSums, int kX, int kWeights>
void add_tile_quads() {
  multiply_tiles<kSums, kX, kWeights>([](Words sums, Words x, Words weights) {
    return (Words)add_quad((Ints)sums, weights, (Ints)x);
  });
}
template <int kSums, int kX, int kWeights>
void add_tile_pairs() {
  multiply_tiles<kSums, kX, kWeights>([](Words sums, Words x, Words weights) {
    return (Words)fma_pairs((Floats)x, (Floats)weights, (Floats)sums);
  });
}

}  // namespace
}  // namespace omni::cpu
