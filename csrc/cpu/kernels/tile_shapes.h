// The shapes of AMX's eight tile registers, as LDTILECFG reads them from memory.
#pragma once

#include "cpu/kernels/vectors.h"

namespace omni::cpu {
namespace {

constexpr int kMostTileRows = 16, kMostTileWords = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileShapes) == 64);

}  // namespace
}  // namespace omni::cpu
