// op::Linear: one product for each part of the weight, by one of three families of kernels.
#include "cuda/host/dispatch.h"
#include "cuda/host/pack.h"

namespace omni::cuda {
namespace {

// A block that has fewer tiles than this spends its time filling and draining its pipeline.
constexpr int kLeastSplitTiles = 8;
constexpr int kMaxSplits = 8;

// The input as the kernels read it, made once for all the parts that want it so.
class Input {
 public:
  Input(const Dispatch& dispatch, const op::Linear& op) : dispatch_(dispatch), op_(op) {}

  void give_floats(Product& product) {
    const Tensor& x = op_.x;
    if (op_.before.kind == Activation::kNone && x.columns == product.pitch && has_aligned_rows(x)) {
      product.x = x.data;
      product.x_stride = x.stride;
    } else {
      give(product, floats_, dispatch_.kernels.stage_floats, 4);
    }
  }
  void give_halves(Product& product) { give(product, halves_, dispatch_.kernels.stage_halves, 2); }

 private:
  void give(Product& product, void*& staged, Kernel<Staging> kernel, int element_bytes) {
    if (!staged) {
      const int64_t count = int64_t{op_.x.rows} * product.pitch;
      staged = dispatch_.scratch.bytes(std::max<int64_t>(count, 1) * element_bytes);
      dispatch_.queue.launch(kernel, spread(count / 4), {staged, op_.x, op_.before, product.pitch});
    }
    product.x = staged;
    product.x_stride = product.pitch;
  }

  const Dispatch& dispatch_;
  const op::Linear& op_;
  void *floats_ = nullptr, *halves_ = nullptr;
};

Product describe(const op::Linear& op, const PackedPart& part, int first) {
  const auto from_first = [&](const float* values) { return values ? values + first : nullptr; };
  return {.y = op.y.slice_columns(first, part.outputs),
          .residual = op.residual ? op.residual.slice_columns(first, part.outputs) : Tensor(),
          .x_rows = op.x.rows,
          .weights = part.data,
          .tiles = part.tiles,
          .pitch = part.pitch,
          .taps = op.weight->taps,
          .stride = op.stride,
          .dilation = op.dilation,
          .padding = op.padding,
          .bias = from_first(op.bias),
          .gate = from_first(op.gate),
          .after = {op.after.kind, op.after.slope, from_first(op.after.alpha)},
          .splits = 1};
}

// Takes the largest block that still gives half the multiprocessors one, and then splits the
// inputs until each has several warps to switch among.
void launch_on_tensor_cores(const Dispatch& dispatch, DType dtype, Product product) {
  const Kernels::Products& choices = dispatch.kernels.products.at(dtype);
  const Tensor y = product.y;
  const auto cover = [&](const TensorShape& block) {
    return Shape{divide_up(y.rows, block.rows()), divide_up(y.columns, block.outputs()), 1,
                 block.threads(), block.shared_bytes(dtype)};
  };
  const auto suits = [&](const TensorShape& block, const TensorShape& smaller) {
    return y.rows > smaller.rows() &&
           2 * cover(block).x * cover(block).y >= dispatch.multiprocessors;
  };
  auto [kernel, shape] = suits(kLarge, kMedium) && y.columns > kMedium.outputs()
                             ? std::pair(choices.large, cover(kLarge))
                         : suits(kMedium, kSmall) ? std::pair(choices.medium, cover(kMedium))
                                                  : std::pair(choices.small, cover(kSmall));

  const int64_t wanted_threads = 16 * kWarp * dispatch.multiprocessors;
  const int most = std::clamp(product.tiles / kLeastSplitTiles, 1, kMaxSplits);
  shape.z = std::clamp<int64_t>(wanted_threads / (shape.x * shape.y * shape.threads), 1, most);
  product.splits = shape.z;
  if (shape.z > 1) product.partials = dispatch.scratch.array<float>(shape.z * y.size()).data();
  dispatch.queue.launch(kernel, shape, product);
  if (shape.z > 1) dispatch.queue.launch(dispatch.kernels.merge_product, spread(y.size()), product);
}

}  // namespace

void Dispatch::operator()(const op::Linear& op) const {
  if (op.y.size() == 0) return;
  const bool is_vector =
      op.y.rows <= kPanelRows && op.weight->taps == 1 && op.stride == 1 && op.padding == 0;
  Input input(*this, op);
  int first = 0;
  for (const PackedPart& part : *static_cast<const PackedParts*>(op.weight->packed.get())) {
    const Kernels::Products& choices = kernels.products.at(part.dtype);
    const int panels = divide_up(part.outputs, kPanelOutputs);
    Product product = describe(op, part, first);
    first += part.outputs;
    if (!part.narrow) {
      const int warps = std::min(kFloatWarps, divide_up(part.tiles, 2));
      input.give_floats(product);
      queue.launch(choices.floats,
                   {divide_up(op.y.rows, kPanelRows), panels, 1, warps * kWarp,
                    4 * warps * kPartialFloats * 4},
                   product);
    } else if (is_vector) {
      const int warps = std::min(kVectorWarps, divide_up(part.tiles, vector_batch(part.dtype)));
      input.give_floats(product);
      queue.launch(choices.vector, {panels, 1, 1, warps * kWarp, warps * kPartialFloats * 4},
                   product);
    } else {
      input.give_halves(product);
      launch_on_tensor_cores(*this, part.dtype, product);
    }
  }
}

}  // namespace omni::cuda
