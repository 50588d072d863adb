// Attention for a few queries, which is a plain read of the cache. Lanes run along the head, and
// each key and value is converted once for up to four queries.
#pragma once

#include "cpu/kernels/cached.h"

namespace omni::cpu {
namespace {

// Lane i is the sum of the lanes of vectors[i].
template <int kCount>
OMNI_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return add_neighbours(sum_each<kCount / 2>(vectors),
                          sum_each<kCount / 2>(vectors + kCount / 2));
  }
}

// Joins the lanes that are equal modulo kPeriod.
template <int kPeriod, typename Join>
OMNI_INLINE Floats fold_lanes(Floats x, const Join& join) {
  if constexpr (kPeriod == kLanes) {
    return x;
  } else {
    return fold_lanes<2 * kPeriod>(join(x, swap_lanes<kPeriod>(x)), join);
  }
}

// Scores are [keys, kQueries], so a lane belongs to query `lane % kQueries`.
template <DType kType, int kQueries, bool kRelative>
class FewQueries {
 public:
  FewQueries(const AttentionJob& job, int first) : job_(job), first_(first), size_(job.head_size) {}

  void run() {
    load_queries();
    int most = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      visible_[lane] = job_.visible[query(lane % kQueries)];
      most = visible_[lane] > most ? visible_[lane] : most;
    }
    __builtin_memset(outputs_, 0, kQueries * size_ * sizeof(float));
    for (int first = 0; first < most; first += kKeyBlock) {
      const int count = smaller(kKeyBlock, most - first);
      score(first, count);
      weigh(count);
      mix(first, count);
    }
    const Floats total = fold_lanes<kQueries>(total_, [](Floats a, Floats b) { return a + b; });
    for (int q = 0; q < kQueries; ++q) {
      for (int i = 0; i < size_; i += kLanes)
        store(job_.outputs[query(q)] + i, load(outputs_ + q * size_ + i) / total[q]);
    }
  }

 private:
  static constexpr int kKeys = kLanes / kQueries;  // in one vector of scores
  static constexpr int kRun = kDenseVectors;       // vectors of a row that are read together
  static constexpr int kBlockBytes = cached_bytes(kType, 32);

  int query(int q) const { return smaller(first_ + q, job_.count - 1); }

  void load_queries() {
    const float scale = kLog2E / __builtin_sqrtf(size_);
    for (int q = 0; q < kQueries; ++q) {
      for (int i = 0; i < size_; i += kLanes) {
        const Floats plain = load(job_.queries[query(q)] + i);
        store(queries_ + q * size_ + i,
              (kRelative ? plain + load(job_.key_bias + i) : plain) * scale);
        if (kRelative)
          store(shifted_ + q * size_ + i, (plain + load(job_.distance_bias + i)) * scale);
      }
    }
  }

  // Values [i, i + kRun * kLanes) of a row. It also asks for those `ahead` bytes on, which the
  // next phase reads.
  OMNI_INLINE void read(const std::byte* row, unsigned i, int64_t ahead,
                        Floats (&run)[kRun]) const {
    constexpr bool kWhole = kRun * kLanes % 32 == 0;
    const std::byte* block = row + i / 32 * kBlockBytes;
    OMNI_UNROLL
    for (int line = 0; line < (kRelative ? 0 : kRun * kLanes * kBlockBytes / 32); line += 64)
      __builtin_prefetch(block + ahead + line);
    OMNI_UNROLL
    for (int n = 0; n < kRun; ++n)
      run[n] = load_cached<kType>(block, (kWhole ? 0 : i % 32) + n * kLanes);
  }

  void score(int first, int count) {
    const int size = size_;
    for (int key = 0; key < count; key += kKeys) {
      Floats sums[kLanes] = {};
      for (int i = 0; i < size; i += kRun * kLanes) {
        OMNI_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          const int64_t row = first + smaller(key + k, count - 1);
          Floats stored[kRun];
          read(job_.keys + row * row_bytes_, i, job_.values - job_.keys, stored);
          OMNI_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            Floats& sum = sums[k * kQueries + q];
            OMNI_UNROLL
            for (int n = 0; n < kRun; ++n) {
              const int at = i + n * kLanes;
              sum = fma(load(queries_ + q * size + at), stored[n], sum);
              if (!kRelative) continue;
              sum = fma(load(shifted_ + q * size + at),
                        load(job_.distances[query(q)] - row * job_.distance_stride + at), sum);
            }
          }
        }
      }
      const Ints keys = lane_numbers() / kQueries + first + key;
      store(scores_ + key * kQueries, keys < visible_ ? sum_each<kLanes>(sums) : splat(kMasked));
    }
  }

  void weigh(int count) {
    Floats top = top_;
    for (int i = 0; i < count * kQueries; i += kLanes) top = max(top, load(scores_ + i));
    top = fold_lanes<kQueries>(top, [](Floats a, Floats b) { return max(a, b); });
    decay_ = exp2(top_ - top);
    top_ = top;
    total_ *= decay_;
    for (int i = 0; i < count * kQueries; i += kLanes) {
      const Floats weights = exp2(load(scores_ + i) - top);
      store(scores_ + i, weights);
      total_ += weights;
    }
  }

  void mix(int first, int count) {
    const int size = size_;
    for (int i = 0; i < size; i += kRun * kLanes) {
      Floats sums[kQueries][kRun] = {};
      for (int key = 0; key < count; ++key) {
        Floats stored[kRun];
        read(job_.values + (first + key) * row_bytes_, i,
             job_.keys - job_.values + kKeyBlock * row_bytes_, stored);
        OMNI_UNROLL
        for (int n = 0; n < kRun; ++n) {
          OMNI_UNROLL
          for (int q = 0; q < kQueries; ++q)
            sums[q][n] = fma(splat(scores_[key * kQueries + q]), stored[n], sums[q][n]);
        }
      }
      OMNI_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        OMNI_UNROLL
        for (int n = 0; n < kRun; ++n) {
          float* output = outputs_ + q * size + i + n * kLanes;
          store(output, fma(load(output), splat(decay_[q]), sums[q][n]));
        }
      }
    }
  }

  const AttentionJob& job_;
  const int first_, size_;
  const int64_t row_bytes_ = size_ * kBlockBytes / 32;
  Ints visible_;
  Floats top_ = splat(kMasked), total_ = {}, decay_;
  alignas(64) float queries_[kQueries * kMaxHead];
  alignas(64) float shifted_[kQueries * kMaxHead];  // for the distances
  alignas(64) float outputs_[kQueries * kMaxHead];
  alignas(64) float scores_[kKeyBlock * kQueries];
};

void attend_few(const AttentionJob& job) {
  with_cache_type(job.dtype, [&]<DType kType>() {
    for (int first = 0; first < job.count; first += 4) {
      if (job.distances) {
        FewQueries<kType, 4, true>(job, first).run();
      } else if (job.count == 1) {
        FewQueries<kType, 1, false>(job, first).run();
      } else {
        FewQueries<kType, 4, false>(job, first).run();
      }
    }
  });
}

}  // namespace
}  // namespace omni::cpu
