// The ops that treat each row or element alone.
#include "cuda/kernels/common.h"

namespace omni::cuda {

// Calls visit(row, column) for this thread's share of a matrix.
template <typename Visit>
OMNI_DEVICE void for_elements(int rows, int columns, Visit visit) {
  const int64_t first = int64_t{blockIdx.x} * kElementThreads * kThreadElements + thread_index();
  int row = first / columns, column = first % columns;
  for (int i = 0; i < kThreadElements && row < rows; ++i) {
    visit(row, column);
    column += kElementThreads;
    if (column < columns) continue;
    row += column / columns;
    column %= columns;
  }
}

OMNI_DEVICE void combine(const op::Combine& op) {
  for_elements(op.y.rows, op.y.columns, [&](int row, int column) {
    const float first = op.a * row_of(op.x, row)[column];
    row_of(op.y, row)[column] = op.z.data ? first + op.b * row_of(op.z, row)[column] : first;
  });
}
OMNI_KERNEL(combine, op::Combine, kElementThreads, combine)

OMNI_DEVICE void swiglu(const op::Swiglu& op) {
  for_elements(op.y.rows, op.y.columns, [&](int row, int column) {
    const float gate = row_of(op.gate, row)[column];
    row_of(op.y, row)[column] = gate * logistic(gate) * row_of(op.up, row)[column];
  });
}
OMNI_KERNEL(swiglu, op::Swiglu, kElementThreads, swiglu)

OMNI_DEVICE void gather(const op::Gather& op) {
  for_elements(op.y.rows, op.y.columns, [&](int row, int column) {
    float& y = row_of(op.y, row)[column];
    const float value = row_of(op.table, op.indices[row])[column];
    y = op.accumulate ? y + value : value;
  });
}
OMNI_KERNEL(gather, op::Gather, kElementThreads, gather)

// A block for each row. The later passes find it in the first-level cache.
OMNI_DEVICE void normalize(const op::Normalize& op) {
  const float* x = row_of(op.x, blockIdx.x);
  float* y = row_of(op.y, blockIdx.x);
  const int count = op.x.columns, first = thread_index(), step = block_threads();
  float mean = 0, squares = 0;
  if (op.norm.kind == Norm::kLayer) {
    for (int i = first; i < count; i += step) mean += x[i];
    mean = block_sum(mean) / count;
  }
  for (int i = first; i < count; i += step) squares += (x[i] - mean) * (x[i] - mean);
  const float factor = norm_factor(op.norm, block_sum(squares), count);
  for (int i = first; i < count; i += step) {
    const float value =
        op.norm.kind == Norm::kNone ? y[i] : scale_and_shift(op.norm, (x[i] - mean) * factor, i);
    y[i] = activate(op.after, value, i);
  }
}
OMNI_KERNEL(normalize, op::Normalize, kNormThreads, normalize)

// A thread for every four inputs of a product.
template <bool kHalves>
OMNI_DEVICE void stage_rows(const Staging& staging) {
  const int64_t index = 4 * grid_thread();
  const int row = index / staging.pitch, column = index % staging.pitch;
  if (row >= staging.x.rows) return;
  Vector<float, 4> values = {};
  OMNI_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (column + i < staging.x.columns) values.at[i] = row_of(staging.x, row)[column + i];
  }
  if (staging.before.kind != Activation::kNone) {
    OMNI_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (column + i >= staging.x.columns) continue;
      values.at[i] = activate(staging.before, values.at[i], column + i);
    }
  }
  if constexpr (kHalves) {
    // A lane's inputs 4t to 4t + 3 go where mma's B operand has that lane's: 2t and 2t + 8.
    uint32_t* step = static_cast<uint32_t*>(staging.y) + index / kStepInputs * 8;
    step[column / 4 % 4] = pack_inputs(values.at[0], values.at[1]);
    step[column / 4 % 4 + 4] = pack_inputs(values.at[2], values.at[3]);
  } else {
    store(static_cast<float*>(staging.y) + index, values);
  }
}
OMNI_KERNEL(stage_halves, Staging, kElementThreads, stage_rows<true>)
OMNI_KERNEL(stage_floats, Staging, kElementThreads, stage_rows<false>)

}  // namespace omni::cuda
