// Walks along a quantized panel, which kernels.h describes, and unpacks its groups.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace omni::cpu {
namespace {

constexpr int kBlockVectors = 2, kBlockWidth = kBlockVectors * kLanes;
using Codes = Words[kBlockVectors][8];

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
  static constexpr int kGroupBytes = group_bytes(kType) * kBlockWidth;
  static constexpr int kScalesAt = 4 * kBits * kBlockWidth;  // in a group
  static constexpr int kFetchAhead = 4096;

  explicit PanelReader(const std::byte* panel) : at_(panel) {}

  OMNI_INLINE void read(int index, WeightGroup& group) {
    if (kIsK && index % 8 == 0) {
      header_ = at_;
      at_ += kSuperHeaderBytes * kBlockWidth;
    }
    fetch(at_, kFetchAhead);
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      OMNI_UNROLL
      for (int q = 0; q < 8; ++q) group.codes[v][q] = read_quad(at_, q, v);
      read_scales(at_, header_, v, group.scale[v], group.shift[v]);
    }
    at_ += kGroupBytes;
  }

  OMNI_INLINE static void fetch(const std::byte* group, int ahead) {
    OMNI_UNROLL
    for (int line = 0; line < kGroupBytes; line += 64) __builtin_prefetch(group + ahead + line);
  }

  // The codes of quad `q` of a group, for vector `v` of the outputs.
  OMNI_INLINE static Words read_quad(const std::byte* group, int q, int v) {
    const std::byte* at = group + 4 * kLanes * v;
    if constexpr (kBits == 8) return load<Words>(at + q * 4 * kBlockWidth);
    Words codes = load<Words>(at + q % 4 * 4 * kBlockWidth) >> (q / 4 * 4) & 0x0f0f0f0f;
    if constexpr (kBits == 5 || kBits == 6) {
      const int bit = q * (kBits - 4), shift = 4 - bit % 8;
      const Words high = load<Words>(at + (4 + bit / 8) * 4 * kBlockWidth);
      codes |=
          (shift > 0 ? high << shift : high >> -shift) & (kBits == 5 ? 0x10101010 : 0x30303030);
    }
    return codes;
  }

  // `header` is that of a K-quant's superblock.
  OMNI_INLINE static void read_scales(const std::byte* group, const std::byte* header, int v,
                                      Floats& scale, Floats& shift) {
    const std::byte* at = group + kScalesAt;
    const int column = v * kLanes;
    if constexpr (kIsK) {
      const Floats common = load_halves(header + 2 * column);
      scale = common * load_signed_bytes(at + column);
      shift = load_signed_bytes(at + kBlockWidth + column) *
              (kBits == 6 ? common : -load_halves(header + 2 * (kBlockWidth + column)));
    } else {
      scale = load_halves(at + 2 * column);
      shift = kOffset ? scale * float{-kOffset} : load_halves(at + 2 * (kBlockWidth + column));
    }
  }

 private:
  static constexpr bool kIsK = is_k_quant(kType);
  static constexpr int kOffset = code_offset(kType);

  const std::byte* at_;
  const std::byte* header_ = nullptr;
};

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

inline void expand(DType dtype, const std::byte* panel, int groups, float* dense) {
  with_block_type(dtype, [&]<DType kType>() { expand_blocks<kType>(panel, groups, dense); });
}

}  // namespace
}  // namespace omni::cpu
