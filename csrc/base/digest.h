// A quick 64-bit hash that is the same in every build. It finds accidents, not forgeries.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>

namespace omni {

constexpr uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ value) * 0x9e3779b97f4a7c15;
  return state ^ state >> 29;
}

inline uint64_t digest(std::span<const std::byte> bytes, uint64_t state = 0) {
  for (size_t start = 0; start < bytes.size(); start += 8) {
    uint64_t word = 0;
    if (bytes.size() - start >= 8) {
      std::memcpy(&word, &bytes[start], 8);
    } else {
      std::memcpy(&word, &bytes[start], bytes.size() - start);
    }
    state = mix(state, word);
  }
  return mix(state, bytes.size());
}

}  // namespace omni
