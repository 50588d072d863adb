#include "gguf/blocks.h"

#include <cstring>

namespace omni {
namespace {

template <typename T>
T take(const uint8_t*& at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  at += sizeof value;
  return value;
}

// `count` bytes become their low nibbles, then their high nibbles.
template <int count>
void split_nibbles(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < count; ++i) {
    codes[i] = bytes[i] & 15;
    codes[i + count] = bytes[i] >> 4;
  }
}

void unpack_small(DType dtype, const uint8_t* at, Block& block) {
  block.scale = take<uint16_t>(at);
  block.minimum = code_offset(dtype) ? 0 : take<uint16_t>(at);
  if (dtype == DType::kQ8_0) {
    std::memcpy(block.codes, at, 32);
    for (int i = 0; i < 32; ++i) block.codes[i] ^= 0x80;
    return;
  }
  const uint32_t high = code_bits(dtype) == 5 ? take<uint32_t>(at) : 0;
  split_nibbles<16>(at, block.codes);
  if (high == 0) return;
  for (int i = 0; i < 32; ++i) block.codes[i] |= (high >> i & 1) << 4;
}

void unpack_with_minimum(DType dtype, const uint8_t* __restrict at, Block& __restrict block) {
  std::memcpy(&block.scale, at, 2);
  std::memcpy(&block.minimum, at + 2, 2);
  const uint8_t* factors = at + 4;
  for (int j = 0; j < 4; ++j) {
    block.first[j] = factors[j] & 63;
    block.second[j] = factors[j + 4] & 63;
    block.first[j + 4] = (factors[j + 8] & 15) | (factors[j] >> 6) << 4;
    block.second[j + 4] = factors[j + 8] >> 4 | (factors[j + 4] >> 6) << 4;
  }
  const uint8_t* high = at + 16;
  const uint8_t* low = dtype == DType::kQ5_K ? high + 32 : high;
  for (int pair = 0; pair < 4; ++pair) split_nibbles<32>(low + 32 * pair, block.codes + 64 * pair);
  if (dtype != DType::kQ5_K) return;
  for (int j = 0; j < 8; ++j) {
    const uint8_t bit = 1 << j;
    for (int i = 0; i < 32; ++i) block.codes[32 * j + i] |= high[i] & bit ? 16 : 0;
  }
}

void unpack_six_bits(const uint8_t* __restrict at, Block& __restrict block) {
  for (int half = 0; half < 2; ++half) {
    uint8_t* codes = block.codes + 128 * half;
    const uint8_t* high = at + 128 + 32 * half;
    split_nibbles<64>(at + 64 * half, codes);
    for (int i = 0; i < 32; ++i) {
      codes[i] |= high[i] << 4 & 48;
      codes[i + 32] |= high[i] << 2 & 48;
      codes[i + 64] |= high[i] & 48;
      codes[i + 96] |= high[i] >> 2 & 48;
    }
  }
  for (int j = 0; j < 8; ++j) {
    block.first[j] = at[192 + 2 * j];
    block.second[j] = at[193 + 2 * j];
  }
  std::memcpy(&block.scale, at + 208, 2);
  block.minimum = 0;
}

void dequantize_block(DType dtype, const Block& block, int count, float* values) {
  const int offset = code_offset(dtype);
  for (int start = 0; start < count; start += 16) {
    const int group = start / kGroupValues;
    float scale = half_to_float(block.scale);
    float minimum = half_to_float(block.minimum);
    if (dtype == DType::kQ6_K) {
      scale *= static_cast<int8_t>(start % kGroupValues ? block.second[group] : block.first[group]);
    } else if (is_k_quant(dtype)) {
      scale *= block.first[group];
      minimum *= -block.second[group];
    }
    for (int i = start; i < start + 16; ++i)
      values[i] = scale * (block.codes[i] - offset) + minimum;
  }
}

}  // namespace

void unpack_block(DType dtype, const std::byte* stored, Block& block) {
  const auto* at = reinterpret_cast<const uint8_t*>(stored);
  if (dtype == DType::kQ6_K) return unpack_six_bits(at, block);
  if (is_k_quant(dtype)) return unpack_with_minimum(dtype, at, block);
  unpack_small(dtype, at, block);
}

void dequantize(DType dtype, const std::byte* stored, std::span<float> values) {
  const auto* at = reinterpret_cast<const uint8_t*>(stored);
  if (dtype == DType::kF32) {
    for (float& value : values) value = take<float>(at);
  } else if (dtype == DType::kF16) {
    for (float& value : values) value = half_to_float(take<uint16_t>(at));
  } else if (dtype == DType::kBF16) {
    for (float& value : values) value = bfloat_to_float(take<uint16_t>(at));
  } else {
    const DTypeTraits& type = traits(dtype);
    Block block;
    for (size_t start = 0; start < values.size(); start += type.block_values) {
      unpack_block(dtype, stored, block);
      dequantize_block(dtype, block, type.block_values, &values[start]);
      stored += type.block_bytes;
    }
  }
}

}  // namespace omni
