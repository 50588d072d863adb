// Products and convolutions on tensor cores. Rows of halves and still packed weights stream through
// a ring of stages in shared memory, and weights are decoded in registers. Outputs are mma's long
// side, so that few rows waste little.
#include "cuda/kernels/tile.h"

namespace omni::cuda {

template <DType kType, TensorShape kShape>
struct TensorBlock {
  static constexpr int kThreads = kShape.threads(), kRows = kShape.rows();
  static constexpr int kOutputs = kShape.outputs(), kRowWarps = kShape.row_warps;
  static constexpr int kStrips = kShape.strips, kPanels = kShape.panels, kStages = kShape.stages;
  static constexpr int kStageBytes = kShape.stage_bytes(kType), kPitch = kShape.result_pitch();
  static constexpr int kRowBytes = 2 * kTileInputs;
  static constexpr int kTileBytes = Tile<kType>::kBytes;
  static constexpr int kPanelBytes = kTileBytes + Tile<kType>::kSuperBytes;
  static_assert(kShape.shared_bytes(kType) <= kMaxSharedBytes);

  // [panel][strip][its first or last 8 rows][mma's four]
  using Sums = float[kPanels][kStrips][2][4];

  static OMNI_DEVICE std::byte* stage(int count) {
    return dynamic_shared<std::byte>() + count % kStages * kStageBytes;
  }
  // A row's eight pieces of 16 bytes are permuted, so that eight rows' lie in different banks.
  static OMNI_DEVICE int piece_offset(int row, int piece) {
    return row * kRowBytes + (piece ^ row % 8) * 16;
  }
  // Warps take strips in turn, so that they share a short block evenly.
  static OMNI_DEVICE int strip_row(int strip) {
    return 16 * (strip * kRowWarps + warp_index() / 4);
  }

  static OMNI_DEVICE void fetch(const Product& product, int tile, std::byte* to) {
    const int piece = thread_index() % 8;
    const int input = tile * kTileInputs + 8 * piece, tap = tap_of(product, input);
    const uint16_t* x = static_cast<const uint16_t*>(product.x) + (input - tap * product.pitch);
    OMNI_UNROLL
    for (int first = 0; first < kRows; first += kThreads / 8) {
      const int row = first + thread_index() / 8;
      const int source = source_row(product, blockIdx.x * kRows + row, tap);
      copy_async(to + piece_offset(row, piece), x + greater(source, 0) * product.x_stride,
                 source >= 0);
    }
    // Past the last panel it is read again, and the results are dropped.
    const int last_panel = (product.y.columns - 1) / kPanelOutputs;
    OMNI_UNROLL
    for (int first = 0; first < 4 * kPanels; first += kThreads / kWarp) {
      const int slot = first + warp_index();
      const int panel = lesser(blockIdx.y * 4 * kPanels + slot, last_panel);
      const std::byte* codes = Tile<kType>::address(product, panel, tile);
      const std::byte* super = Tile<kType>::super_address(product, panel, tile);
      OMNI_UNROLL
      for (int plane = 0; plane < kPanelBytes; plane += kPlaneBytes) {
        const int at = plane + 16 * lane_index();
        if (at >= kPanelBytes) continue;
        copy_async(to + kRows * kRowBytes + slot * kPanelBytes + at,
                   at < kTileBytes ? codes + at : super + (at - kTileBytes), true);
      }
    }
  }

  static OMNI_DEVICE void multiply(const std::byte* from, int rows, Sums& sums) {
    const int lane = lane_index();
    Tile<kType> tiles[kPanels];
    OMNI_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const std::byte* tile =
          from + kRows * kRowBytes + (warp_index() % 4 * kPanels + panel) * kPanelBytes;
      tiles[panel].read(tile, tile + kTileBytes);
    }
    OMNI_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      uint32_t a[kPanels][4];
      OMNI_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) tiles[panel].halves(step, a[panel]);
      OMNI_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        if (strip_row(strip) >= rows) continue;
        uint32_t b[4];
        load_matrices(b, from + piece_offset(strip_row(strip) + lane / 16 * 8 + lane % 8,
                                             2 * step + lane / 8 % 2));
        OMNI_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          mma(sums[panel][strip][0], a[panel], b[0], b[1]);
          mma(sums[panel][strip][1], a[panel], b[2], b[3]);
        }
      }
    }
  }

  // Through shared memory, so that neighbouring threads write neighbouring outputs.
  static OMNI_DEVICE void write(const Product& product, int rows, const Sums& sums) {
    float* results = dynamic_shared<float>();
    float* corner = results + lane_index() % 4 * 2 * kPitch +
                    warp_index() % 4 * kPanels * kPanelOutputs + lane_index() / 4;
    OMNI_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      OMNI_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        OMNI_UNROLL
        for (int i = 0; i < 8; ++i) {
          corner[(strip_row(strip) + i / 4 * 8 + i % 2) * kPitch + panel * kPanelOutputs +
                 i / 2 % 2 * 8] = sums[panel][strip][i / 4][i % 4];
        }
      }
    }
    sync_block();
    const int column = thread_index() % kOutputs, output = blockIdx.y * kOutputs + column;
    if (output >= product.y.columns) return;
    for (int local = thread_index() / kOutputs; local < rows; local += kThreads / kOutputs) {
      const int row = blockIdx.x * kRows + local;
      const float sum = kHeadroom * results[local * kPitch + column];
      if (product.splits == 1) {
        finish(product, row, output, sum);
      } else {
        product
            .partials[(int64_t{blockIdx.z} * product.y.rows + row) * product.y.columns + output] =
            sum;
      }
    }
  }

  static OMNI_DEVICE void run(const Product& product) {
    const int rows = lesser(kRows, product.y.rows - blockIdx.x * kRows);
    const int first = product.tiles * blockIdx.z / product.splits;
    const int count = product.tiles * (blockIdx.z + 1) / product.splits - first;
    Sums sums = {};
    for (int done = 1 - kStages; done < count; ++done) {
      if (done >= 0) {
        wait_copies<kStages - 2>();
        sync_block();  // also: every warp has left the stage that is filled next
      }
      const int ahead = done + kStages - 1;
      if (ahead < count) fetch(product, first + ahead, stage(ahead));
      commit_copies();
      if (done >= 0) multiply(stage(done), rows, sums);
    }
    sync_block();
    write(product, rows, sums);
  }
};

#define OMNI_TENSOR_SHAPE(type, name, shape)                     \
  OMNI_KERNEL(name##_product_##type, Product, (shape.threads()), \
              TensorBlock<DType::k##type, shape>::run)
#define OMNI_TENSOR_PRODUCT(type)          \
  OMNI_TENSOR_SHAPE(type, small, kSmall)   \
  OMNI_TENSOR_SHAPE(type, medium, kMedium) \
  OMNI_TENSOR_SHAPE(type, large, kLarge)
OMNI_NARROW_TYPES(OMNI_TENSOR_PRODUCT)

OMNI_DEVICE void merge_product(const Product& product) {
  const int64_t index = grid_thread(), size = int64_t{product.y.rows} * product.y.columns;
  if (index >= size) return;
  float sum = 0;
  for (int split = 0; split < product.splits; ++split)
    sum += product.partials[split * size + index];
  finish(product, index / product.y.columns, index % product.y.columns, sum);
}
OMNI_KERNEL(merge_product, Product, kElementThreads, merge_product)

}  // namespace omni::cuda
