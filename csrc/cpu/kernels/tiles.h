// Products on AMX's tiles, whose instructions are declared before this file is included. They read
// the panels and the staged activations of AVX-512 as those are.
//
// The 8-bit products repeat the vector kernels' arithmetic to the bit. So a few rows, which would
// leave the tiles idle, go to those kernels, and a row's result still ignores its neighbours.
#pragma once

#include "cpu/kernels/panel_reader.h"

namespace omni::cpu {
namespace {

constexpr int kFewestTiledRows = 8;
constexpr int kPanelWidth = kDenseVectors * kLanes, kVectorBytes = 4 * kLanes;
static_assert(kLanes == kMostTileWords && kDenseVectors == 4);

// Tiles 0 to 3 hold sums, these two activations, and the last two weights.
constexpr int kXTile = 4, kWeightTile = 6;

// Calls step.operator()<0>() and so on, since a tile's number is part of its instruction.
template <int kCount>
OMNI_INLINE void for_each_constant(const auto& step) {
  if constexpr (kCount > 0) {
    for_each_constant<kCount - 1>(step);
    step.template operator()<kCount - 1>();
  }
}

// Configures the thread's tiles for `rows` rows, in blocks of one height, and `depth` words a step.
class TiledRows {
 public:
  TiledRows(int rows, int depth) : rows_(rows) {
    const int blocks = (rows + kMostTileRows - 1) / kMostTileRows;
    height = (rows + blocks - 1) / blocks;
    TileShapes shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.rows[tile] = tile < kWeightTile ? height : depth;
      shapes.row_bytes[tile] = tile >= kXTile && tile < kWeightTile ? 4 * depth : kVectorBytes;
    }
    configure_tiles(shapes);
  }
  // Tiles that are left in use make every context switch save 8 KB.
  ~TiledRows() { release_tiles(); }

  // Calls block(first, done). The last block moves up to end with the rows, so that its first
  // `done` rows repeat those of the one before.
  OMNI_INLINE void for_each_block(const auto& block) const {
    for (int start = 0; start < rows_; start += height) {
      const int first = smaller(start, rows_ - height);
      block(first, start - first);
    }
  }

  int height;

 private:
  int rows_;
};

void multiply_pairs_on_tiles(const DenseJob& job) {
  const TiledRows tiled(job.rows, kMostTileWords);
  tiled.for_each_block([&](int first, int) {
    for_each_constant<kDenseVectors>([]<int v>() { zero_tile<v>(); });
    const float* panel = static_cast<const float*>(job.panel);
    for (int tap = 0; tap < job.taps; ++tap) {
      const float* x = job.x + first * job.row_step + tap * job.tap_step;
      for (int k = 0; k < job.depth; k += kMostTileWords, panel += kMostTileWords * kPanelWidth) {
        load_tile<kXTile>(x + k, 4 * job.row_step);
        for_each_constant<kDenseVectors>([&]<int v>() {
          load_tile<kWeightTile + v % 2>(panel + v * kLanes, 4 * kPanelWidth);
          add_tile_pairs<v, kXTile, kWeightTile + v % 2>();
        });
      }
    }
    for_each_constant<kDenseVectors>([&]<int v>() {
      save_tile<v>(job.sums + first * kPanelWidth + v * kLanes, 4 * kPanelWidth);
    });
  });
}

// One span of a block of rows. `x` is its first row's span, and `dots` is [rows, kDenseVectors].
OMNI_INLINE void dot_span_on_tiles(const float* x, int64_t row_step, const float* panel,
                                   Ints (*dots)[kDenseVectors]) {
  load_tile<kXTile>(x, 4 * row_step);
  load_tile<kXTile + 1>(x + kMostTileWords, 4 * row_step);
  for_each_constant<kDenseVectors>([&]<int v>() {
    zero_tile<v>();
    for_each_constant<2>([&]<int half>() {
      const float* codes = panel + half * kMostTileWords * kPanelWidth + v * kLanes;
      load_tile<kWeightTile + half>(codes, 4 * kPanelWidth);
      add_tile_quads<v, kXTile + half, kWeightTile + half>();
    });
  });
  for_each_constant<kDenseVectors>([&]<int v>() { save_tile<v>(&dots[0][v], sizeof dots[0]); });
}

// A span's activations are its quads, its scale, and the word that cancels the weights' offset.
void multiply_spans_on_tiles(const DenseJob& job) {
  constexpr int kInputWords = kSpanQuads + 2, kSpanWords = kSpanWeightWords * kPanelWidth;
  const TiledRows tiled(job.rows, kMostTileWords);
  __builtin_memset(job.sums, 0, job.rows * kPanelWidth * sizeof(float));
  for (int span = 0; span < job.depth / kInputWords; ++span) {
    const float* panel = static_cast<const float*>(job.panel) + span * kSpanWords;
    const float* scales = panel + kSpanQuads * kPanelWidth;
    for (int byte = 0; job.next && byte < 4 * kSpanWords; byte += 64)
      __builtin_prefetch(job.next + 4 * span * kSpanWords + byte, 0, 2);
    tiled.for_each_block([&](int first, int done) {
      const float* x = job.x + first * job.row_step + span * kInputWords;
      Ints dots[kMostTileRows][kDenseVectors];
      dot_span_on_tiles(x, job.row_step, panel, dots);
      for (int r = done; r < tiled.height; ++r) {
        const float* own = x + r * job.row_step + kSpanQuads;
        const Floats scale = splat(own[0]);
        const Ints start = splat(load<int32_t>(own + 1));
        OMNI_UNROLL
        for (int v = 0; v < kDenseVectors; ++v) {
          float* at = job.sums + (first + r) * kPanelWidth + v * kLanes;
          store(at,
                fma(to_floats(dots[r][v] + start), scale * load(scales + v * kLanes), load(at)));
        }
      }
    });
  }
}

// Data takes long to pass between tiles and vectors. So several groups are unpacked, then all of
// them are multiplied, and then all are scaled.
template <DType kType>
class TiledBlocks {
 public:
  explicit TiledBlocks(const BlockJob& job) : job_(job), tiled_(job.rows, 8 / kParts) {}

  void run() {
    __builtin_memset(job_.sums, 0, job_.rows * kBlockWidth * sizeof(float));
    PanelReader<kType> reader(job_.panel);
    for (int tap = 0; tap < job_.taps; ++tap) {
      for (int index = 0; index < job_.groups; index += kGroups) {
        const int count = smaller(kGroups, job_.groups - index);
        for (int g = 0; g < count; ++g) reader.read(index + g, weights_[g]);
        const ByteGroup* x =
            static_cast<const ByteGroup*>(job_.x) + tap * job_.tap_step + index * job_.group_step;
        tiled_.for_each_block([&](int first, int done) {
          multiply(x + first, count);
          for (int r = done; r < tiled_.height; ++r)
            add_row(job_.sums + (first + r) * kBlockWidth, x + first + r, r, count);
        });
      }
    }
  }

 private:
  static constexpr int kBits = code_bits(kType);
  static constexpr int kParts = kBits == 6 ? 2 : 1;  // Q6_K has a scale for each half of a group
  static constexpr int kGroups = 4;

  OMNI_INLINE void multiply(const ByteGroup* x, int count) {
    for_each_constant<kGroups * kParts>([&]<int piece>() {
      constexpr int g = piece / kParts, kQuad = piece % kParts * 4, kSide = piece % 2;
      if (g >= count) return;
      load_tile<kXTile + kSide>(x[g * job_.group_step].quads + kQuad, sizeof(ByteGroup));
      for_each_constant<kBlockVectors>([&]<int v>() {
        constexpr int kSums = kSide * kBlockVectors + v;
        zero_tile<kSums>();
        load_tile<kWeightTile + v>(&weights_[g].codes[v][kQuad], kVectorBytes);
        add_tile_quads<kSums, kXTile + kSide, kWeightTile + v>();
        save_tile<kSums>(dots_[piece][v], kVectorBytes);
      });
    });
  }

  OMNI_INLINE void add_row(float* sums, const ByteGroup* x, int r, int count) const {
    Floats totals[kBlockVectors];
    __builtin_memcpy(totals, sums, sizeof totals);
    for (int g = 0; g < count; ++g, x += job_.group_step) {
      const WeightGroup& weights = weights_[g];
      OMNI_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int32_t start = kBits == 6   ? x->plain.offsets[part]
                              : kBits == 8 ? x->plain.centring
                                           : 0;
        OMNI_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          if (kBits < 6) totals[v] = fma(weights.shift[v], splat(x->plain.sum), totals[v]);
          totals[v] = fma(to_floats(dots_[g * kParts + part][v][r] + start),
                          (part ? weights.shift : weights.scale)[v] * x->scale, totals[v]);
        }
      }
    }
    __builtin_memcpy(sums, totals, sizeof totals);
  }

  const BlockJob& job_;
  const TiledRows tiled_;
  WeightGroup weights_[kGroups];
  Ints dots_[kGroups * kParts][kBlockVectors][kMostTileRows];
};

double multiply_tile_registers(bool bytes, int rounds) {
  const TiledRows tiled(kMostTileRows, kMostTileWords);
  for (int round = 0; round < rounds; ++round) {
    for_each_constant<4>([&]<int v>() {
      bytes ? add_tile_quads<v, kXTile, kWeightTile>() : add_tile_pairs<v, kXTile, kWeightTile>();
    });
  }
  return 4.0 * rounds * kMostTileRows * kMostTileWords * kLanes * (bytes ? 8 : 4);
}

// The kernels of `kVectors`, with the products moved onto tiles where those suit.
template <const Kernels& kVectors>
Kernels with_tiles(const char* name) {
  Kernels table = kVectors;
  table.name = name;
  // Tiles add bfloat16 products in an order of their own, so here the rows may not decide.
  table.dense = [](Dense format, const DenseJob& job) {
    const bool suits = format == Dense::kPairs && job.depth % kMostTileWords == 0;
    suits ? multiply_pairs_on_tiles(job) : kVectors.dense(format, job);
  };
  table.spans = [](const DenseJob& job) {
    job.rows < kFewestTiledRows ? kVectors.spans(job) : multiply_spans_on_tiles(job);
  };
  table.blocks = [](const BlockJob& job) {
    if (job.rows < kFewestTiledRows) return kVectors.blocks(job);
    with_block_type(job.dtype, [&]<DType kType>() { TiledBlocks<kType>(job).run(); });
  };
  table.multiply_registers = [](Tolerance width, int rounds) {
    return width == Tolerance::kFloat
               ? kVectors.multiply_registers(width, rounds)
               : multiply_tile_registers(width == Tolerance::kEightBits, rounds);
  };
  return table;
}

}  // namespace
}  // namespace omni::cpu
