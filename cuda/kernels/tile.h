// One lane's share of a tile of weights (see parameters.h), and the end of every product.
#pragma once

#include "cuda/kernels/common.h"

namespace omni::cuda {

template <DType kType>
class Tile {
 public:
  static constexpr int kBytes = tile_layout(kType).tile_bytes();
  static constexpr int kSuperBytes = tile_layout(kType).super_bytes;

  static OMNI_DEVICE const std::byte* address(const Product& product, int panel, int tile) {
    constexpr TileLayout kLayout = tile_layout(kType);
    return in_global(product.weights) + panel * kLayout.panel_bytes(product.tiles) + tile * kBytes;
  }
  static OMNI_DEVICE const std::byte* super_address(const Product& product, int panel, int tile) {
    return address(product, panel, product.tiles) + tile / kSuperTiles * kSuperBytes;
  }

  OMNI_DEVICE void read(const Product& product, int panel, int tile) {
    read(address(product, panel, tile), super_address(product, panel, tile));
  }

  // From global or shared memory.
  OMNI_DEVICE void read(const std::byte* tile, const std::byte* super) {
    constexpr TileLayout kLayout = tile_layout(kType);
    const int lane = lane_index(), group = lane / 4;
    OMNI_UNROLL
    for (int plane = 0; plane < kLayout.code_words / 4; ++plane) {
      read_words<4>(codes_ + 4 * plane, tile + plane * kPlaneBytes, lane);
    }
    read_words<kLayout.high_words>(high_, tile + kLayout.high_offset(), lane);
    read_words<kLayout.super_bytes / 32>(super_, super, group);
    const std::byte* factors = tile + kLayout.factor_offset();
    read_words<kLayout.factor_bytes / 32>(factors_, factors, group);
    if constexpr (kSixBitFactors) {  // 24 bits for each output, stored as 32 and 16
      factors_[1] = factors_[0] >> 24 | uint32_t{load<uint16_t>(factors + 32 + 2 * group)} << 8;
    }
  }

  // The A operand of a step.
  OMNI_DEVICE void halves(int step, uint32_t (&a)[4]) const {
    OMNI_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (kType == DType::kF16) {
        a[pair] = codes_[4 * step + pair];
      } else {
        // 0x6400 is the half 1024, whose last place is 1, so a code in its low bits adds itself.
        constexpr uint32_t kBase = 0x64006400, kZero = kBase + 0x10001 * code_offset(kType);
        const Affine line = affine(step, pair % 2);
        a[pair] = multiply_add_halves(subtract_halves(code_pair(4 * step + pair) | kBase, kZero),
                                      pack_halves(line.scale, line.scale),
                                      pack_halves(line.minimum, line.minimum));
      }
    }
  }

  // The same weights unrounded: [output g or g + 8][input].
  OMNI_DEVICE void floats(int step, float (&weights)[2][4]) const {
    OMNI_UNROLL
    for (int index = 0; index < 8; ++index) {
      const int pair = 4 * step + index / 2, side = index % 2, upper = pair % 2;
      float& weight = weights[upper][index / 4 * 2 + side];
      if constexpr (kType == DType::kF32) {
        weight = bits_to_float(codes_[2 * pair + side]);
      } else if constexpr (kType == DType::kF16) {
        weight = half_of(codes_[pair], side);
      } else {  // the same trick with the float 2^23
        constexpr float kZero = 0x1p23f + code_offset(kType);
        const uint32_t code = code_pair(pair) >> 16 * side & 0xff;
        const Affine line = affine(step, upper);
        weight = line.scale * (bits_to_float(0x4b000000 | code) - kZero) + line.minimum;
      }
    }
  }

 private:
  static constexpr bool kSixBitFactors = kType == DType::kQ4_K || kType == DType::kQ5_K;

  struct Affine {
    float scale, minimum;
  };

  template <int kCount>
  static OMNI_DEVICE void read_words(uint32_t* to, const std::byte* from, int index) {
    if constexpr (kCount > 0) {
      const auto words = load<Vector<uint32_t, kCount>>(from + 4 * kCount * index);
      OMNI_UNROLL
      for (int i = 0; i < kCount; ++i) to[i] = words.at[i];
    }
  }

  OMNI_DEVICE uint32_t code_pair(int pair) const {
    constexpr int kBits = code_bits(kType);
    if constexpr (kBits == 8) {
      return codes_[pair / 2] >> 8 * (pair % 2) & 0x00ff00ff;
    } else {
      uint32_t code = codes_[pair / 4] >> 4 * (pair % 4) & 0x000f000f;
      if constexpr (kBits == 5) code |= (high_[0] >> pair & 0x00010001) << 4;
      if constexpr (kBits == 6) code |= (high_[pair / 8] >> 2 * (pair % 8) & 0x00030003) << 4;
      return code;
    }
  }

  // An output's word of factors covers the tile's two groups of 32 inputs. Q6_K: a signed byte for
  // each step. Q4_K and Q5_K: two scales and two minima of six bits. The others: two halves, with
  // the minima in a second word.
  OMNI_DEVICE Affine affine(int step, int upper) const {
    const uint32_t factors = factors_[upper];
    const int group = step / 2;
    if constexpr (kType == DType::kQ6_K) {
      return {half_of(super_[0], upper) * static_cast<int8_t>(factors >> 8 * step), 0};
    } else if constexpr (kSixBitFactors) {
      return {half_of(super_[upper], 0) * (factors >> 6 * group & 63),
              -half_of(super_[upper], 1) * (factors >> (12 + 6 * group) & 63)};
    } else if constexpr (code_offset(kType) == 0) {
      return {half_of(factors, group), half_of(factors_[2 + upper], group)};
    } else {
      return {half_of(factors, group), 0};
    }
  }

  uint32_t codes_[tile_layout(kType).code_words], high_[2], factors_[4], super_[2];
};

// The row of x that a tap of an output row reads, or -1 where it reads zeros.
OMNI_DEVICE int source_row(const Product& product, int row, int tap) {
  const int source = row * product.stride + tap * product.dilation - product.padding;
  const bool inside = row < product.y.rows && tap < product.taps && source < product.x_rows;
  return inside && source >= 0 ? source : -1;
}

OMNI_DEVICE int tap_of(const Product& product, int input) {
  return input < product.pitch ? 0 : input / product.pitch;
}

OMNI_DEVICE void finish(const Product& product, int row, int output, float sum) {
  if (product.bias) sum += product.bias[output];
  sum = activate(product.after, sum, output);
  if (product.gate) sum *= product.gate[output];
  if (product.residual.data) sum += row_of(product.residual, row)[output];
  row_of(product.y, row)[output] = sum;
}

// Adds up `parts` partial [kPanelRows, kPanelOutputs] results that are in shared memory.
OMNI_DEVICE void finish_panel(const Product& product, int panel, int first_row, int parts) {
  sync_block();
  const int count = lesser(kPanelRows, product.y.rows - first_row) * kPanelOutputs;
  for (int index = thread_index(); index < count; index += block_threads()) {
    const int output = panel * kPanelOutputs + index % kPanelOutputs;
    if (output >= product.y.columns) continue;
    float sum = 0;
    for (int part = 0; part < parts; ++part) {
      sum += dynamic_shared<float>()[part * kPartialFloats + index];
    }
    finish(product, first_row + index / kPanelOutputs, output, sum);
  }
}

}  // namespace omni::cuda
