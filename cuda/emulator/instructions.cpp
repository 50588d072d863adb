// In the manual's words, lane 4g + t has groupID g and threadID_in_group t.
#include "cuda/emulator/instructions.h"

namespace omni::cuda::emulator {
namespace {

float element(const uint32_t* pairs, int index) {
  return half_to_float(pairs[index / 2] >> 16 * (index % 2));
}

// A plain float in between would round twice. Rounding that one to odd keeps the second right.
uint32_t round_to_half(double value) {
  const float nearest = value;
  uint32_t bits = std::bit_cast<uint32_t>(nearest);
  if (nearest != value && bits % 2 == 0 && std::isfinite(nearest)) {
    bits += std::abs(value) > std::abs(nearest) ? 1 : -1;
  }
  return float_to_half(std::bit_cast<float>(bits));
}

// Lanes 8m to 8m + 7 name the rows of matrix m.
void read_matrices(void* const (&operands)[kLanes], uint16_t (&matrices)[4][8][8]) {
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(matrices[lane / 8][lane % 8], static_cast<MatrixOperands*>(operands[lane])->row,
                16);
  }
}

}  // namespace

// "Matrix Fragments for mma.m16n8k16 with floating point type"
void mma(void* const (&operands)[kLanes]) {
  float a[16][16], b[16][8], d[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<MmaOperands*>(operands[lane]);
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const bool is_upper = !(i < 2 || (i >= 4 && i < 6));
      a[g + 8 * is_upper][2 * t + i % 2 + 8 * (i >= 4)] = element(own.a, i);
    }
    for (int i = 0; i < 4; ++i) b[2 * t + i % 2 + 8 * (i >= 2)][g] = element(own.b, i);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) d[row][column] += a[row][k] * b[k][column];
    }
  }
  if (has_faulty_mma) std::swap(d[0][0], d[8][0]);
  for (int lane = 0; lane < kLanes; ++lane) {
    float* sums = static_cast<MmaOperands*>(operands[lane])->sums;
    for (int i = 0; i < 4; ++i) sums[i] += d[lane / 4 + 8 * (i >= 2)][2 * (lane % 4) + i % 2];
  }
}

// Four neighbouring lanes take a row of each matrix, or with .trans a column.
void load_matrices(void* const (&operands)[kLanes]) {
  uint16_t matrices[4][8][8];
  read_matrices(operands, matrices);
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* to = static_cast<MatrixOperands*>(operands[lane])->to;
    const int g = lane / 4, t = lane % 4;
    for (int m = 0; m < 4; ++m) to[m] = matrices[m][g][2 * t] | matrices[m][g][2 * t + 1] << 16;
  }
}

void load_matrices_transposed(void* const (&operands)[kLanes]) {
  uint16_t matrices[4][8][8];
  read_matrices(operands, matrices);
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t* to = static_cast<MatrixOperands*>(operands[lane])->to;
    const int g = lane / 4, t = lane % 4;
    for (int m = 0; m < 4; ++m) to[m] = matrices[m][2 * t][g] | matrices[m][2 * t + 1][g] << 16;
  }
}

void shuffle_xor(void* const (&operands)[kLanes]) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = *static_cast<ShuffleOperands*>(operands[lane]);
    own.result = static_cast<ShuffleOperands*>(operands[(lane ^ own.mask) % kLanes])->value;
  }
}

void meet_only(void* const (&)[kLanes]) {}

uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int index) {
    return round_to_half(double{element(&a, index)} * element(&b, index) + element(&c, index));
  };
  return half(0) | half(1) << 16;
}

// .satfinite leaves NaN alone.
uint32_t pack_halves(float low, float high) {
  constexpr float kLargest = 65504;
  const auto half = [&](float value) -> uint32_t {
    return std::isnan(value) ? 0x7fff : float_to_half(std::clamp(value, -kLargest, kLargest));
  };
  return half(low) | half(high) << 16;
}

}  // namespace omni::cuda::emulator
