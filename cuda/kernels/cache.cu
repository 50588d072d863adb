// Writing keys and values into a cache, and moving them within it.
#include "cuda/kernels/heads.h"

namespace omni::cuda {

inline constexpr int kLaneValues = kMaxHeadSize / kWarp;

// In these three, a warp holds one head: values[i] is element lane + 32 i, or zero past the end.
OMNI_DEVICE void normalize_head(float (&values)[kLaneValues], int size, const Norm& norm) {
  float mean = 0, squares = 0;
  if (norm.kind == Norm::kLayer) {
    OMNI_UNROLL
    for (const float value : values) mean += value;
    mean = warp_sum(mean) / size;
  }
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    if (lane_index() + i * kWarp < size) squares += (values[i] - mean) * (values[i] - mean);
  }
  const float factor = norm_factor(norm, warp_sum(squares), size);
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    const int at = lane_index() + i * kWarp;
    if (at < size) values[i] = scale_and_shift(norm, (values[i] - mean) * factor, at);
  }
}

OMNI_DEVICE void rotate_head(float (&values)[kLaneValues], int size, const Rope& rope,
                             int position) {
  float* head = dynamic_shared<float>() + warp_index() * kMaxHeadSize;
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) head[lane_index() + i * kWarp] = values[i];
  sync_warp();
  for (int pair = lane_index(); pair < size / 2; pair += kWarp) {
    float& first = head[rope.adjacent ? 2 * pair : pair];
    float& second = head[rope.adjacent ? 2 * pair + 1 : pair + size / 2];
    float sine, cosine;
    sincosf(position * rope.frequencies[pair], &sine, &cosine);
    const float a = first, b = second;
    first = a * cosine - b * sine;
    second = b * cosine + a * sine;
  }
  sync_warp();
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) values[i] = head[lane_index() + i * kWarp];
}

template <DType kType>
OMNI_DEVICE void write_head(std::byte* row, const float (&values)[kLaneValues], int size) {
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    if (i * kWarp < size) write_cached<kType>(row, lane_index() + i * kWarp, size, values[i]);
  }
}

// A warp for each head of a row: the keys', the values', then the queries'.
template <DType kType>
OMNI_DEVICE void append(const op::Append& op) {
  const int size = op.layout.head_size, heads = op.layout.heads;
  const int slot = blockIdx.y * kAppendWarps + warp_index();
  const bool is_query = slot >= 2 * heads, is_value = !is_query && slot >= heads;
  const int head = is_query ? slot - 2 * heads : slot % heads;
  if (is_query && head * size >= op.q.columns) return;
  const CacheRow row = op.rows[blockIdx.x];
  float* x = row_of(is_query ? op.q : is_value ? op.v : op.k, blockIdx.x) + head * size;

  float values[kLaneValues];
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    const int at = lane_index() + i * kWarp;
    values[i] = at < size ? x[at] : 0;
  }
  const Norm& norm = is_query ? op.q_norm : op.k_norm;
  if (!is_value && norm.kind != Norm::kNone) normalize_head(values, size, norm);
  if (!is_value && op.rope.frequencies) rotate_head(values, size, op.rope, row.position);

  if (!is_query) {
    std::byte* rows = head_rows(op.layout, row, op.layer, is_value, head);
    return write_head<kType>(rows + row.index * op.layout.row_bytes(), values, size);
  }
  OMNI_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    if (lane_index() + i * kWarp < size) x[lane_index() + i * kWarp] = values[i];
  }
}

// How many of the next moves can be made at once: up to one that touches a row which an earlier of
// them writes.
OMNI_DEVICE int independent_moves(const op::RowMove* moves, int left) {
  const int count = lesser(kMoveWarps, left), own = lane_index() % kMoveWarps;
  int limit = count;
  for (int earlier = 0; earlier < own && own < count; ++earlier) {
    if (moves[earlier].to == moves[own].from || moves[earlier].to == moves[own].to) limit = own;
  }
  return -warp_max<kMoveWarps>(-limit);
}

// A block for each head of each layer. Its warps take a row each, and all read before any writes.
template <DType kType>
OMNI_DEVICE void move_rows(const op::Move& op) {
  const int size = op.layout.head_size, row_bytes = op.layout.row_bytes(), total = op.moves.size();
  const bool turns = op.turn != 0 && blockIdx.x / op.layout.heads % 2 == 0;
  std::byte* rows = in_global(op.cache) + int64_t{blockIdx.x} * op.capacity * row_bytes;
  std::byte* held = dynamic_shared<std::byte>() + warp_index() * kHeadBytes;
  const auto copy_row = [&](std::byte* to, const std::byte* from) {
    for (int at = 2 * lane_index(); at < row_bytes; at += 2 * kWarp) {
      store(to + at, load<uint16_t>(from + at));
    }
  };
  for (int done = 0, count; done < total; done += count) {
    count = independent_moves(op.moves.data() + done, total - done);
    const bool has_row = warp_index() < count;
    const op::RowMove move = op.moves.data()[done + (has_row ? warp_index() : 0)];
    const std::byte* from = rows + int64_t{move.from} * row_bytes;
    std::byte* to = rows + int64_t{move.to} * row_bytes;
    float values[kLaneValues] = {};
    if (has_row && turns) {
      OMNI_UNROLL
      for (int i = 0; i < kLaneValues; ++i) {
        const int at = lane_index() + i * kWarp;
        if (at < size) values[i] = read_cached<kType, 1>(from, at).at[0];
      }
      rotate_head(values, size, op.rope, op.turn);
    }
    if (has_row && !turns) copy_row(held, from);
    sync_block();
    if (has_row && turns) write_head<kType>(to, values, size);
    if (has_row && !turns) copy_row(to, held);
    sync_block();
  }
}

#define OMNI_CACHE_KERNELS(type)                                            \
  OMNI_BOUNDED_KERNEL(append_##type, op::Append, (kAppendWarps * kWarp), 4, \
                      append<DType::k##type>)                               \
  OMNI_BOUNDED_KERNEL(move_##type, op::Move, (kMoveWarps * kWarp), 2, move_rows<DType::k##type>)
OMNI_CACHE_TYPES(OMNI_CACHE_KERNELS)

}  // namespace omni::cuda
