// Attention in float32 with a running softmax: for `exact`, for the conformer's relative scores,
// and for head sizes that flash attention lacks. A query's result does not depend on the others.
#include "cuda/kernels/heads.h"

namespace omni::cuda {

// `kWidth` elements of a key, or of the distance table, are loaded at once.
template <DType kType, int kWidth>
class FloatAttention {
 public:
  static OMNI_DEVICE void run(const op::Attend& op) { FloatAttention(op).attend(); }

 private:
  static constexpr int kQueryLanes = kFloatKeys / kFloatQueries;
  static constexpr int kColumns = kMaxHeadSize / kFloatKeys;  // of the result, for each thread

  // Blocks are [queries, heads, sequences].
  OMNI_DEVICE explicit FloatAttention(const op::Attend& op)
      : op_(op),
        size_(op.layout.head_size),
        start_(blockIdx.y * size_),
        count_(lesser(kFloatQueries, op.q.rows / op.sequences - blockIdx.x * kFloatQueries)),
        weights_(dynamic_shared<float>()),
        rescales_(weights_ + kFloatQueries * kFloatKeys),
        totals_(rescales_ + kFloatQueries),
        visible_(reinterpret_cast<int*>(totals_ + kFloatQueries)),
        distances_(visible_ + kFloatQueries),
        queries_(totals_ + 3 * kFloatQueries) {}

  OMNI_DEVICE int row(int query) const {
    return (blockIdx.x * kFloatQueries + query) * op_.sequences + blockIdx.z;
  }

  // [for the keys or for the distances, query, size]
  OMNI_DEVICE void read_queries() const {
    const op::Relative& relative = op_.relative;
    for (int index = thread_index(); index < count_ * size_; index += kFloatKeys) {
      const int column = start_ + index % size_;
      const float q = row_of(op_.q, row(index / size_))[column];
      queries_[index] = relative.table.data ? q + relative.key_bias[column] : q;
      if (relative.table.data) {
        queries_[kFloatQueries * size_ + index] = q + relative.distance_bias[column];
      }
    }
    if (const int query = thread_index(); query < kFloatQueries) {
      visible_[query] = query < count_ ? op_.rows[row(query)].visible : 0;
      distances_[query] = query < count_ ? relative.zero + op_.rows[row(query)].index : 0;
    }
  }

  // This thread's key against every query.
  OMNI_DEVICE void score(const std::byte* keys, int key, int end) const {
    float scores[kFloatQueries] = {};
    for (int column = 0; column < size_ && key < end; column += kWidth) {
      const auto values = read_cached<kType, kWidth>(keys + key * op_.layout.row_bytes(), column);
      OMNI_UNROLL
      for (int query = 0; query < kFloatQueries; ++query) {
        if (query >= count_) continue;
        const auto q = load<Vector<float, kWidth>>(queries_ + query * size_ + column);
        OMNI_UNROLL
        for (int i = 0; i < kWidth; ++i) scores[query] += q.at[i] * values.at[i];
      }
    }
    OMNI_UNROLL
    for (int query = 0; query < kFloatQueries; ++query) {
      const bool seen = key < visible_[query];
      if (seen && op_.relative.table.data) scores[query] += distance_score(query, key);
      weights_[query * kFloatKeys + thread_index()] = seen ? scores[query] : -INFINITY;
    }
  }

  OMNI_DEVICE float distance_score(int query, int key) const {
    const float* encoded = row_of(op_.relative.table, distances_[query] - key) + start_;
    float sum = 0;
    for (int column = 0; column < size_; column += kWidth) {
      const auto values = load<Vector<float, kWidth>>(encoded + column);
      const auto q =
          load<Vector<float, kWidth>>(queries_ + (kFloatQueries + query) * size_ + column);
      OMNI_UNROLL
      for (int i = 0; i < kWidth; ++i) sum += q.at[i] * values.at[i];
    }
    return sum;
  }

  // Scores become weights. A group of lanes serves each query, and keeps its `top` and `total`.
  OMNI_DEVICE void weigh(float& top, float& total) const {
    const int query = thread_index() / kQueryLanes, first = thread_index() % kQueryLanes;
    if (warp_index() * (kWarp / kQueryLanes) >= count_) return;
    float* weights = weights_ + query * kFloatKeys;
    const float scale = 1 / sqrtf(size_), before = top;
    for (int key = first; key < kFloatKeys; key += kQueryLanes) top = fmaxf(top, weights[key]);
    top = warp_max<kQueryLanes>(top);
    float sum = 0;
    for (int key = first; key < kFloatKeys; key += kQueryLanes) {
      sum += weights[key] = expf((weights[key] - top) * scale);
    }
    const float rescale = expf((before - top) * scale);
    total = total * rescale + warp_sum<kQueryLanes>(sum);
    if (first > 0) return;
    rescales_[query] = rescale;
    totals_[query] = total;
  }

  OMNI_DEVICE void mix(const std::byte* values, int column, int keys,
                       float (&sums)[kFloatQueries]) const {
    OMNI_UNROLL
    for (int query = 0; query < kFloatQueries; ++query) {
      if (query < count_) sums[query] *= rescales_[query];
    }
    const int row_bytes = op_.layout.row_bytes();
    for (int key = 0; key < keys; ++key) {
      const float value = read_cached<kType, 1>(values + key * row_bytes, column).at[0];
      OMNI_UNROLL
      for (int query = 0; query < kFloatQueries; ++query) {
        sums[query] += weights_[query * kFloatKeys + key] * value;
      }
    }
  }

  OMNI_DEVICE void attend() const {
    const int head = blockIdx.y / (gridDim.y / op_.layout.heads);
    const CacheRow& place = op_.rows[row(0)];
    const std::byte* keys = head_rows(op_.layout, place, op_.layer, 0, head);
    const std::byte* values = head_rows(op_.layout, place, op_.layer, 1, head);
    read_queries();
    sync_block();
    int end = 0;
    for (int query = 0; query < count_; ++query) end = greater(end, visible_[query]);

    float top = kLowest, total = 0, sums[kColumns][kFloatQueries] = {};
    for (int first = 0; first < end; first += kFloatKeys) {
      score(keys, first + thread_index(), end);
      sync_block();
      weigh(top, total);
      sync_block();
      OMNI_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        const int column = thread_index() + i * kFloatKeys;
        if (column >= size_) continue;
        mix(values + first * op_.layout.row_bytes(), column, lesser(kFloatKeys, end - first),
            sums[i]);
      }
      sync_block();
    }
    OMNI_UNROLL
    for (int index = 0; index < kColumns * kFloatQueries; ++index) {
      const int i = index / kFloatQueries, query = index % kFloatQueries;
      const int column = thread_index() + i * kFloatKeys;
      if (column >= size_ || query >= count_) continue;
      row_of(op_.y, row(query))[start_ + column] = sums[i][query] / totals_[query];
    }
  }

  const op::Attend& op_;
  int size_, start_, count_;
  // In shared memory.
  float *weights_, *rescales_, *totals_;
  int *visible_, *distances_;
  float* queries_;
};

#define OMNI_FLOAT_ATTENTION(type)                                           \
  OMNI_BOUNDED_KERNEL(float_attention_##type, op::Attend, kFloatKeys, 2,     \
                      FloatAttention<DType::k##type, 4>::run)                \
  OMNI_BOUNDED_KERNEL(unaligned_attention_##type, op::Attend, kFloatKeys, 2, \
                      FloatAttention<DType::k##type, 1>::run)
OMNI_CACHE_TYPES(OMNI_FLOAT_ATTENTION)

}  // namespace omni::cuda
