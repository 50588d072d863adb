// Products with quantized panels. A group of weights is unpacked once, into registers, and then
// meets every row.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace omni::cpu {
namespace {

constexpr int kBlockWidth = kBlockVectors * kLanes;

// A weight is scale * code + shift. In Q6_K it is scale * (code - 32), with `shift` standing for
// the scale of the group's second half.
struct WeightGroup {
  Codes codes;
  Floats scale[kBlockVectors], shift[kBlockVectors];
};

template <DType kType>
class PanelReader {
 public:
  static constexpr int kBits = code_bits(kType);

  explicit PanelReader(const std::byte* panel) : at_(panel) {}

  OMNI_INLINE void read(int index, WeightGroup& group) {
    if (kIsK && index % 8 == 0) {
      header_ = at_;
      at_ += kSuperHeaderBytes * kBlockWidth;
    }
    OMNI_UNROLL
    for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(at_ + kFetchAhead + line);
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      read_codes(at_ + 4 * kLanes * v, group.codes[v]);
      read_scales(at_ + 4 * kBits * kBlockWidth, v * kLanes, group.scale[v], group.shift[v]);
    }
    at_ += kBytes;
  }

 private:
  static constexpr bool kIsK = is_k_quant(kType);
  static constexpr int kOffset = code_offset(kType);
  static constexpr int kBytes = group_bytes(kType) * kBlockWidth;
  static constexpr int kFetchAhead = 4096;

  OMNI_INLINE static void read_codes(const std::byte* at, Words (&codes)[8]) {
    OMNI_UNROLL
    for (int q = 0; q < 8; ++q) {
      if constexpr (kBits == 8) {
        codes[q] = load<Words>(at + q * 4 * kBlockWidth);
      } else {
        codes[q] = load<Words>(at + q % 4 * 4 * kBlockWidth) >> (q / 4 * 4) & 0x0f0f0f0f;
      }
      if constexpr (kBits == 5 || kBits == 6) {
        const int bit = q * (kBits - 4), shift = 4 - bit % 8;
        const Words high = load<Words>(at + (4 + bit / 8) * 4 * kBlockWidth);
        codes[q] |=
            (shift > 0 ? high << shift : high >> -shift) & (kBits == 5 ? 0x10101010 : 0x30303030);
      }
    }
  }

  OMNI_INLINE void read_scales(const std::byte* at, int column, Floats& scale,
                               Floats& shift) const {
    if constexpr (kIsK) {
      const Floats common = load_halves(header_ + 2 * column);
      scale = common * load_signed_bytes(at + column);
      shift = load_signed_bytes(at + kBlockWidth + column) *
              (kBits == 6 ? common : -load_halves(header_ + 2 * (kBlockWidth + column)));
    } else {
      scale = load_halves(at + 2 * column);
      shift = kOffset ? scale * float{-kOffset} : load_halves(at + 2 * (kBlockWidth + column));
    }
  }

  const std::byte* at_;
  const std::byte* header_ = nullptr;
};

// Quads [kFirst, kFirst + kCount) of kRows rows against all the panel's outputs.
template <int kBits, int kFirst, int kCount, int kRows>
OMNI_INLINE void add_products(float* sums, const WeightGroup& weights, const ByteGroup* x) {
  Ints dots[kRows][kBlockVectors];
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const int32_t start = kBits == 6                        ? x[r].offsets[kFirst / 4]
                          : kBits == 8 && !kDotCentresBytes ? x[r].centring
                                                            : 0;
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) dots[r][v] = splat(start);
  }
  dot_rows<kBits, kFirst, kCount>(dots, weights.codes, x);
  OMNI_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = splat(x[r].scale), total = splat(x[r].sum);
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      float* at = sums + r * kBlockWidth + v * kLanes;
      const Floats sum = kBits < 6 ? fma(weights.shift[v], total, load(at)) : load(at);
      store(at,
            fma(to_floats(dots[r][v]), (kFirst ? weights.shift : weights.scale)[v] * scale, sum));
    }
  }
}

// sums: [kRows, kBlockWidth]
template <int kBits, int kRows>
OMNI_INLINE void accumulate(float* sums, const WeightGroup& weights, const ByteGroup* x) {
  add_products<kBits, 0, kBits == 6 ? 4 : 8, kRows>(sums, weights, x);
  if constexpr (kBits == 6) add_products<kBits, 4, 4, kRows>(sums, weights, x);
}

// One row is a plain read of memory, which any store between its loads slows, so the sums and the
// weights keep to registers.
template <DType kType>
[[gnu::noinline]] void multiply_row(const BlockJob& job) {
  Floats sums[kBlockVectors] = {};
  PanelReader<kType> reader(job.panel);
  const ByteGroup* x = job.x;
  for (int index = 0; index < job.groups; ++index, x += job.group_step) {
    WeightGroup weights;
    reader.read(index, weights);
    accumulate<code_bits(kType), 1>(reinterpret_cast<float*>(sums), weights, x);
  }
  for (int v = 0; v < kBlockVectors; ++v) store(job.sums + v * kLanes, sums[v]);
}

template <DType kType>
void multiply_blocks(const BlockJob& job) {
  constexpr int kBits = code_bits(kType);
  if (job.rows == 1 && job.taps == 1) return multiply_row<kType>(job);
  const int rows = job.rows;
  float* const sums = job.sums;
  for (int i = 0; i < rows * kBlockWidth; i += kLanes) store(sums + i, Floats{});
  PanelReader<kType> reader(job.panel);
  const int64_t group_step = job.group_step;
  for (int tap = 0; tap < job.taps; ++tap) {
    const ByteGroup* x = job.x + tap * job.tap_step;
    for (int index = 0, groups = job.groups; index < groups; ++index, x += group_step) {
      WeightGroup weights;
      reader.read(index, weights);
      int r = 0;
      for (; r + kDotRows <= rows; r += kDotRows)
        accumulate<kBits, kDotRows>(sums + r * kBlockWidth, weights, x + r);
      for (; r < rows; ++r) accumulate<kBits, 1>(sums + r * kBlockWidth, weights, x + r);
    }
  }
}

template <DType kType>
void expand_blocks(const std::byte* panel, int groups, float* dense) {
  PanelReader<kType> reader(panel);
  for (int index = 0; index < groups; ++index) {
    WeightGroup group;
    reader.read(index, group);
    for (int i = 0; i < kGroupValues; ++i, dense += kDenseVectors * kLanes) {
      OMNI_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const Floats code = to_floats((Ints)(group.codes[v][i / 4] >> (i % 4 * 8) & 255));
        store(dense + v * kLanes, kType == DType::kQ6_K
                                      ? (code - 32) * (i < 16 ? group.scale : group.shift)[v]
                                      : fma(code, group.scale[v], group.shift[v]));
      }
    }
  }
}

template <typename Call>
OMNI_INLINE void with_block_type(DType dtype, const Call& call) {
  using enum DType;
  // clang-format off
  switch (dtype) {
    case kQ4_0: return call.template operator()<kQ4_0>();
    case kQ4_1: return call.template operator()<kQ4_1>();
    case kQ5_0: return call.template operator()<kQ5_0>();
    case kQ5_1: return call.template operator()<kQ5_1>();
    case kQ4_K: return call.template operator()<kQ4_K>();
    case kQ5_K: return call.template operator()<kQ5_K>();
    case kQ6_K: return call.template operator()<kQ6_K>();
    default: return call.template operator()<kQ8_0>();
  }
  // clang-format on
}

void blocks(const BlockJob& job) {
  with_block_type(job.dtype, [&]<DType kType>() { multiply_blocks<kType>(job); });
}

void expand(DType dtype, const std::byte* panel, int groups, float* dense) {
  with_block_type(dtype, [&]<DType kType>() { expand_blocks<kType>(panel, groups, dense); });
}

}  // namespace
}  // namespace omni::cpu
