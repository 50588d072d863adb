// Counter-based random numbers: any element of a named stream directly, the same on every backend.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace omni {

constexpr uint32_t crc32(std::string_view text) {
  uint32_t crc = ~0u;
  for (const char byte : text) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

struct RandomStream {
  uint64_t key = 0;

  static constexpr RandomStream named(std::string_view name, uint32_t seed) {
    return {static_cast<uint64_t>(crc32(name) ^ seed) << 32};
  }

  // In (0, 1): SplitMix64 of the counter.
  constexpr float uniform(uint64_t index) const {
    uint64_t z = (key + index + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    z ^= z >> 31;
    return (static_cast<float>(static_cast<int32_t>(z >> 41)) + 0.5f) * 0x1p-23f;
  }

  // Box-Muller of uniform values 2 * index and 2 * index + 1.
  float normal(uint64_t index) const {
    return std::sqrt(-2 * std::log(uniform(2 * index))) *
           std::cos(2 * std::numbers::pi_v<float> * uniform(2 * index + 1));
  }
};

}  // namespace omni
