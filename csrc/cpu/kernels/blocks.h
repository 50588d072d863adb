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
  Words codes[8];
  Floats scale, shift;
};

template <DType kType>
class PanelReader {
 public:
  static constexpr int kBits = code_bits(kType);

  explicit PanelReader(const std::byte* panel) : at_(panel) {}

  OMNI_INLINE void read(int index, WeightGroup (&groups)[kBlockVectors]) {
    if (kIsK && index % 8 == 0) {
      header_ = at_;
      at_ += kSuperHeaderBytes * kBlockWidth;
    }
    OMNI_UNROLL
    for (int line = 0; line < kBytes; line += 64)
      __builtin_prefetch(at_ + kFetchAhead + line, 0, 2);
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      read_codes(at_ + 4 * kLanes * v, groups[v].codes);
      read_scales(at_ + 4 * kBits * kBlockWidth, v * kLanes, groups[v]);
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

  OMNI_INLINE void read_scales(const std::byte* at, int column, WeightGroup& group) const {
    if constexpr (kIsK) {
      const Floats scale = load_halves(header_ + 2 * column);
      group.scale = scale * load_signed_bytes(at + column);
      group.shift = load_signed_bytes(at + kBlockWidth + column) *
                    (kBits == 6 ? scale : -load_halves(header_ + 2 * (kBlockWidth + column)));
    } else {
      group.scale = load_halves(at + 2 * column);
      group.shift =
          kOffset ? group.scale * float{-kOffset} : load_halves(at + 2 * (kBlockWidth + column));
    }
  }

  const std::byte* at_;
  const std::byte* header_ = nullptr;
};

// sums: [kRows, kBlockWidth]
template <int kBits, int kRows>
OMNI_INLINE void accumulate(float* sums, const WeightGroup (&weights)[kBlockVectors],
                            const ByteGroup* x) {
  Floats results[kBlockVectors][kRows];
  OMNI_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    const WeightGroup& group = weights[v];
    constexpr int kParts = kBits == 6 ? 2 : 1, kQuads = 8 / kParts;
    Ints dots[kParts][kRows];
    OMNI_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int32_t* quads[kRows];
      OMNI_UNROLL
      for (int r = 0; r < kRows; ++r) {
        dots[part][r] = kBits == 6 ? splat(x[r].offsets[part]) : Ints{};
        quads[r] = x[r].quads + part * kQuads;
      }
      dot_rows<kBits, kQuads>(dots[part], group.codes + part * kQuads, quads);
    }
    OMNI_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Floats sum = load(sums + r * kBlockWidth + v * kLanes);
      if constexpr (kBits == 6) {
        const Floats both =
            fma(to_floats(dots[0][r]), group.scale, to_floats(dots[1][r]) * group.shift);
        results[v][r] = fma(both, splat(x[r].scale), sum);
      } else {
        if (kBits != 8 || !kDotCentresBytes) sum = fma(group.shift, splat(x[r].sum), sum);
        results[v][r] = fma(to_floats(dots[0][r]), group.scale * x[r].scale, sum);
      }
    }
  }
  OMNI_UNROLL
  for (int i = 0; i < kRows * kBlockVectors; ++i)
    store(sums + i * kLanes, results[i % kBlockVectors][i / kBlockVectors]);
}

template <DType kType>
void multiply_blocks(const BlockJob& job) {
  constexpr int kBits = code_bits(kType);
  const int rows = job.rows;
  float* const sums = job.sums;
  for (int i = 0; i < rows * kBlockWidth; i += kLanes) store(sums + i, Floats{});
  PanelReader<kType> reader(job.panel);
  const ByteGroup* x = job.x;
  for (int index = 0, groups = job.groups; index < groups; ++index) {
    WeightGroup weights[kBlockVectors];
    reader.read(index, weights);
    int r = 0;
    for (; r + kDotRows <= rows; r += kDotRows)
      accumulate<kBits, kDotRows>(sums + r * kBlockWidth, weights, x + r);
    if (kDotRows > 1 && r < rows) accumulate<kBits, 1>(sums + r * kBlockWidth, weights, x + r);
    x += rows;
  }
}

template <DType kType>
void expand_blocks(const std::byte* panel, int groups, float* dense) {
  PanelReader<kType> reader(panel);
  for (int index = 0; index < groups; ++index) {
    WeightGroup weights[kBlockVectors];
    reader.read(index, weights);
    for (int i = 0; i < kGroupValues; ++i, dense += kDenseVectors * kLanes) {
      OMNI_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const WeightGroup& group = weights[v];
        const Floats code = to_floats((Ints)(group.codes[i / 4] >> (i % 4 * 8) & 255));
        store(dense + v * kLanes, kType == DType::kQ6_K
                                      ? (code - 32) * (i < 16 ? group.scale : group.shift)
                                      : fma(code, group.scale, group.shift));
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
