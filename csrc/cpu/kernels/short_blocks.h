// Products with quantized panels, where bytes are summed in 16 bits. Widening those sums costs as
// much as a quad's products, so runs are as long as each type allows.
#pragma once

#include "cpu/kernels/dense.h"
#include "cpu/kernels/panel_reader.h"

namespace omni::cpu {
namespace {

// Calls tile<rows>(first row, codes_at) over all rows for one group. The first kLead rows meet the
// codes as they are unpacked. With kMore there are other rows, in tiles of up to kMost, which read
// them again from the first cache.
template <DType kType, int kLead, bool kMore, int kMost>
OMNI_INLINE void share_group(const std::byte* group, int rows, const auto& tile) {
  constexpr bool kKeeps = kMore && kType != DType::kQ8_0;
  Words codes[8][kBlockVectors];
  const auto unpack = [&](int q, int v) {
    // Bytes that several quads share are read again, which costs less than spilling them.
    if (kLead == 1) keep_in_register(group);
    const Words quad = PanelReader<kType>::read_quad(group, q, v);
    return kKeeps ? codes[q][v] = quad : quad;
  };
  tile.template operator()<kLead>(0, unpack);
  if constexpr (kMore) {
    for_each_tile<kMost>(rows - kLead, [&]<int kRows>(int first) {
      if (kKeeps) keep_in_memory(codes);
      tile.template operator()<kRows>(
          kLead + first, [&](int q, int v) { return kKeeps ? codes[q][v] : unpack(q, v); });
    });
  }
}

// Several streams at once each need less of a start.
template <DType kType, int kLead>
OMNI_INLINE void fetch_after(const std::byte* group) {
  PanelReader<kType>::fetch(group, kLead > kFewRows    ? PanelReader<kType>::kFetchAhead
                                   : is_k_quant(kType) ? 1024
                                                       : 512);
}

// The types that have a floating-point scale for each group. The sums of kRun quads fit 16 bits.
template <DType kType, int kLead, bool kMore, int kRun>
class GroupProduct {
 public:
  [[gnu::noinline, gnu::flatten]] static void run(const BlockJob job) {
    const int rows = kMore ? job.rows : kLead, panels = kLead > kFewRows ? 1 : job.panels;
    __builtin_memset(job.sums, 0, panels * rows * kBlockWidth * sizeof(float));
    const std::byte* group = job.panel;
    for (int tap = 0; tap < job.taps; ++tap) {
      const auto* x = static_cast<const ByteGroup*>(job.x) + tap * job.tap_step;
      for (int left = job.groups; left > 0; --left, x += job.group_step) {
        for (int panel = 0; panel < panels; ++panel)
          add_group(job.sums + panel * rows * kBlockWidth, rows, group + panel * job.panel_step, x);
        group += Reader::kGroupBytes;
      }
    }
  }

 private:
  using Reader = PanelReader<kType>;
  static constexpr bool kBytes = kType == DType::kQ8_0;

  OMNI_INLINE static void add_group(float* sums, int rows, const std::byte* group,
                                    const ByteGroup* x) {
    fetch_after<kType, kLead>(group);
    Floats scale[kBlockVectors], shift[kBlockVectors];
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      Reader::read_scales(group, nullptr, v, scale[v], shift[v]);
    const auto tile = [&]<int kRows>(int first, const auto& codes_at) {
      if (kRows > 4) keep_in_memory(scale), keep_in_memory(shift);
      const ByteGroup* inputs = x + first;
      Ints dots[kRows][kBlockVectors];
      OMNI_UNROLL
      for (int run = 0; run < 8 / kRun; ++run) {
        dot_run<kRun, kRows, kBytes>(
            [&](int q, int v) { return codes_at(run * kRun + q, v); },
            [&](int r, int q) { return inputs[r].quads[run * kRun + q]; },
            [&](int r) { return inputs[r].starts[run]; },
            [&](int r, int v, Ints shorts) {
              dots[r][v] = run == 0 ? widen(shorts) : dots[r][v] + widen(shorts);
              if (run < 8 / kRun - 1)
                return kRows > 4 ? keep_in_memory(dots[r][v]) : keep_in_register(dots[r][v]);
              float* at = sums + (first + r) * kBlockWidth + v * kLanes;
              const Floats sum =
                  kBytes ? load(at) : fma(shift[v], splat(inputs[r].plain.sum), load(at));
              store(at, fma(to_floats(dots[r][v]), scale[v] * inputs[r].scale, sum));
            });
      }
    };
    share_group<kType, kLead, kMore, kRun == 2 ? 4 : kTileRows>(group, rows, tile);
  }
};

// K-quants. Widening is a multiplication, so it applies a group's integer scale at no cost. A
// superblock's activations share one scale, and floating point is needed once for its eight groups.
template <DType kType, int kLead, bool kMore>
class SuperblockProduct {
 public:
  [[gnu::noinline, gnu::flatten]] static void run(const BlockJob job) {
    const int rows = kMore ? job.rows : kLead, panels = kLead > kFewRows ? 1 : job.panels;
    const int64_t step = job.group_step;
    Totals totals[kMore ? kRowBlock : kPanelsAtOnce * kLead];
    __builtin_memset(totals, 0, panels * rows * sizeof(Totals));
    __builtin_memset(job.sums, 0, panels * rows * kBlockWidth * sizeof(float));
    const std::byte* header = job.panel;
    for (int tap = 0; tap < job.taps; ++tap) {
      const auto* x = static_cast<const SuperblockPiece*>(job.x) + tap * job.tap_step;
      for (int left = job.groups; left > 0; left -= 8, x += kSuperblockPieces * step) {
        const std::byte* group = header + kSuperHeaderBytes * kBlockWidth;
        _Pragma("GCC unroll 1") for (unsigned index = 0; index < 8; ++index) {
          const int32_t* starts = x[(kStartsPiece + index / 4) * step].starts[index % 4];
          _Pragma("GCC unroll 1") for (int panel = 0; panel < panels; ++panel) {
            add_group(totals + panel * rows, rows, group + panel * job.panel_step, x + index * step,
                      starts);
          }
          group += Reader::kGroupBytes;
        }
        for (int panel = 0; panel < panels; ++panel) {
          settle(job.sums + panel * rows * kBlockWidth, totals + panel * rows, rows,
                 header + panel * job.panel_step, x + kSummaryPiece * step);
        }
        header = group;
      }
    }
  }

 private:
  using Reader = PanelReader<kType>;
  using Totals = Ints[kBlockVectors];  // of a row, over the superblock so far

  static constexpr bool kHasMinimums = kType != DType::kQ6_K;
  // Quads whose sums fit 16 bits. Those of Q6_K do once its offset of 32 is cancelled.
  static constexpr int kRun = kType == DType::kQ4_K ? 8 : 4;
  static constexpr int kPieceWords = sizeof(SuperblockPiece) / 4;

  OMNI_INLINE static void add_group(Totals* totals, int rows, const std::byte* group,
                                    const SuperblockPiece* x, const int32_t* starts) {
    fetch_after<kType, kLead>(group);
    constexpr int kScales = kHasMinimums ? 1 : 2;  // Q6_K has one for each half of a group
    Ints scales[kScales][kBlockVectors];           // twice in every lane
    OMNI_UNROLL
    for (int i = 0; i < kScales * kBlockVectors; ++i) {
      const std::byte* at = group + Reader::kScalesAt + i * kLanes;
      scales[i / kBlockVectors][i % kBlockVectors] = zip_bytes(at, at);
    }
    const auto tile = [&]<int kRows>(int first, const auto& codes_at) {
      if (kRows > 4) keep_in_memory(scales);
      OMNI_UNROLL
      for (int run = 0; run < 8 / kRun; ++run) {
        dot_run<kRun, kRows, !kHasMinimums>(
            [&](int q, int v) { return codes_at(run * kRun + q, v); },
            [&, inputs = x + first](int r, int q) { return inputs[r].quads[run * kRun + q]; },
            [&, own = starts + first * kPieceWords](int r) { return own[r * kPieceWords + run]; },
            [&, own = totals + first](int r, int v, Ints shorts) {
              own[r][v] += dot_shorts(shorts, scales[run % kScales][v]);
              if (kRows > 2) keep_in_memory(own[r][v]);
            });
      }
    };
    share_group<kType, kLead, kMore, kTileRows>(group, rows, tile);
  }

  // Moves a superblock's totals into the sums, less the products of its minimums.
  OMNI_INLINE static void settle(float* sums, Totals* totals, int rows, const std::byte* header,
                                 const SuperblockPiece* x) {
    Floats scale[kBlockVectors], minimum[kBlockVectors];
    Ints factors[4][kBlockVectors];  // of the minimum, for two groups each
    OMNI_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      scale[v] = load_halves(header + 2 * v * kLanes);
      minimum[v] = -load_halves(header + 2 * (kBlockWidth + v * kLanes));
      const std::byte* at = header + (kSuperHeaderBytes + 1) * kBlockWidth + Reader::kScalesAt;
      OMNI_UNROLL
      for (int pair = 0; pair < 4; ++pair, at += 2 * Reader::kGroupBytes)
        factors[pair][v] = zip_bytes(at + v * kLanes, at + v * kLanes + Reader::kGroupBytes);
    }
    for (int r = 0; r < rows; ++r, sums += kBlockWidth) {
      Ints shifts[kBlockVectors] = {};
      OMNI_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Ints inputs = splat(load<int32_t>(x[r].summary.totals + 2 * pair));
        OMNI_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) shifts[v] += dot_shorts(factors[pair][v], inputs);
      }
      const Floats input_scale = splat(x[r].summary.scale);
      OMNI_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        Floats product = to_floats(totals[r][v]) * scale[v];
        if (kHasMinimums) product = fma(to_floats(shifts[v]), minimum[v], product);
        store(sums + v * kLanes, fma(product, input_scale, load(sums + v * kLanes)));
        totals[r][v] = Ints{};
      }
    }
  }
};

template <DType kType, int kRun, int kLead, bool kMore = false>
using Product = std::conditional_t<is_k_quant(kType), SuperblockProduct<kType, kLead, kMore>,
                                   GroupProduct<kType, kLead, kMore, kRun>>;

template <DType kType, int kRun>
void multiply_blocks(const BlockJob& job) {
  // clang-format off
  switch (job.rows) {
    case 1: return Product<kType, kRun, 1>::run(job);
    case 2: return Product<kType, kRun, 2>::run(job);
    case 3: return Product<kType, kRun, 3>::run(job);
    case 4: return Product<kType, kRun, 4>::run(job);
    default: return Product<kType, kRun, 4, true>::run(job);
  }
  // clang-format on
}

void blocks(const BlockJob& job) {
  if (job.rounding == Rounding::kLengths) return multiply_blocks<DType::kQ8_0, 4>(job);
  with_block_type(job.dtype, [&]<DType kType>() {
    multiply_blocks<kType, kType == DType::kQ8_0 ? 2 : (128 >> code_bits(kType))>(job);
  });
}

}  // namespace
}  // namespace omni::cpu
