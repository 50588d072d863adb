// Products of a few rows, which are bound by memory. Weights go from global memory straight into
// mma operands, so that decoding them is nearly all the arithmetic there is.
#include "cuda/kernels/tile.h"

namespace omni::cuda {

template <DType kType>
OMNI_DEVICE void vector_product(const Product& product) {
  constexpr int kBatch = vector_batch(kType);
  const int panel = blockIdx.x, group = lane_index() / 4, member = lane_index() % 4;
  // The lanes of group g supply row g. Those past the last repeat it, which costs no more traffic.
  const float* x = static_cast<const float*>(product.x) +
                   lesser(group, product.y.rows - 1) * product.x_stride + 4 * member;
  float sums[2][4] = {};  // two chains, so that an mma need not wait for the one before
  for (int first = warp_index() * kBatch; first < product.tiles; first += block_warps() * kBatch) {
    Tile<kType> tiles[kBatch];
    OMNI_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      tiles[i].read(product, panel, lesser(first + i, product.tiles - 1));
    }
    OMNI_UNROLL
    for (int step = 0; step < kBatch * kTileSteps; ++step) {
      const int input = first * kTileInputs + step * kStepInputs;
      Vector<float, 4> values = {};
      if (input < product.pitch) values = load<Vector<float, 4>>(x + input);
      uint32_t a[4];
      tiles[step / kTileSteps].halves(step % kTileSteps, a);
      mma(sums[step % 2], a, pack_inputs(values.at[0], values.at[1]),
          pack_inputs(values.at[2], values.at[3]));
    }
  }
  float* partial = dynamic_shared<float>() + warp_index() * kPartialFloats;
  OMNI_UNROLL
  for (int i = 0; i < 4; ++i) {
    partial[(2 * member + i % 2) * kPanelOutputs + group + i / 2 * 8] =
        kHeadroom * (sums[0][i] + sums[1][i]);
  }
  finish_panel(product, panel, 0, block_warps());
}

#define OMNI_VECTOR_PRODUCT(type)                                     \
  OMNI_KERNEL(vector_product_##type, Product, (kVectorWarps * kWarp), \
              vector_product<DType::k##type>)
OMNI_NARROW_TYPES(OMNI_VECTOR_PRODUCT)

}  // namespace omni::cuda
