// Products and convolutions in float32. The order of a sum depends only on the weight's shape, so
// a row's result is the same in any pass.
#include "cuda/kernels/tile.h"

namespace omni::cuda {

template <DType kType>
OMNI_DEVICE void float_product(const Product& product) {
  const int first_row = blockIdx.x * kPanelRows, panel = blockIdx.y;
  const int group = lane_index() / 4, member = lane_index() % 4;
  const int rows = product.y.rows - first_row;
  float sums[kPanelRows][2] = {};
  for (int index = warp_index(); index < product.tiles; index += block_warps()) {
    Tile<kType> tile;
    tile.read(product, panel, index);
    OMNI_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const int input = index * kTileInputs + step * kStepInputs, tap = tap_of(product, input);
      const float* x =
          static_cast<const float*>(product.x) + (input - tap * product.pitch + 4 * member);
      float weights[2][4];
      tile.floats(step, weights);
      OMNI_UNROLL
      for (int row = 0; row < kPanelRows; ++row) {
        if (row >= rows) break;
        const int source = source_row(product, first_row + row, tap);
        if (source < 0) continue;
        const auto values = load<Vector<float, 4>>(x + source * product.x_stride);
        OMNI_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums[row][0] += weights[0][i] * values.at[i];
          sums[row][1] += weights[1][i] * values.at[i];
        }
      }
    }
  }
  float* partial = dynamic_shared<float>() + (4 * warp_index() + member) * kPartialFloats;
  OMNI_UNROLL
  for (int row = 0; row < kPanelRows; ++row) {
    partial[row * kPanelOutputs + group] = sums[row][0];
    partial[row * kPanelOutputs + group + 8] = sums[row][1];
  }
  finish_panel(product, panel, first_row, 4 * block_warps());
}

#define OMNI_FLOAT_PRODUCT(type)                                               \
  OMNI_BOUNDED_KERNEL(float_product_##type, Product, (kFloatWarps * kWarp), 2, \
                      float_product<DType::k##type>)
OMNI_NARROW_TYPES(OMNI_FLOAT_PRODUCT)
OMNI_FLOAT_PRODUCT(F32)

}  // namespace omni::cuda
