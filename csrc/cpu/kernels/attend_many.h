// Attention for many queries, as two matrix products.
#pragma once

#include "cpu/kernels/cached.h"
#include "cpu/kernels/dense.h"

namespace omni::cpu {
namespace {

// Each lane is a query, and scores and outputs are held transposed. So keys and values are read
// as the cache stores them, and the softmax needs no sum across lanes.
template <Dense kFormat, int kVectors>
class QueryTile {
 public:
  explicit QueryTile(const AttentionJob& job) : job_(job), size_(job.head_size) {}

  void run() {
    load_queries();
    int fewest = job_.visible[0], most = 0;
    for (int lane = 0; lane < kWidth; ++lane) {
      visible_[lane] = job_.visible[smaller(lane, job_.count - 1)];
      fewest = smaller(fewest, visible_[lane]);
      most = visible_[lane] > most ? visible_[lane] : most;
    }
    for (int v = 0; v < kVectors; ++v) {
      top_[v] = splat(kMasked);
      total_[v] = Floats{};
    }
    __builtin_memset(outputs_, 0, size_ * kWidth * sizeof(float));
    for (int first = 0; first < most; first += kKeyBlock) {
      const int count = smaller(kKeyBlock, most - first);
      score(first, count);
      if (first + count > fewest) mask(first, count);
      weigh(count);
      mix(first, count);
    }
    store_outputs();
  }

 private:
  static constexpr int kWidth = kVectors * kLanes;
  static constexpr int kPerWord = kFormat == Dense::kPairs ? 2 : 1;

  void load_queries() {
    const float scale = kLog2E / __builtin_sqrtf(size_);
    for (int lane = 0; lane < kWidth; ++lane) {
      const float* query = job_.queries[smaller(lane, job_.count - 1)];
      for (int i = 0; i < size_; ++i) queries_[i * kWidth + lane] = query[i] * scale;
    }
    if (kPerWord == 1) return;
    for (int i = 0; i < size_; i += 2) {
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        const float* from = queries_ + i * kWidth + lane;
        store(queries_ + i / 2 * kWidth + lane, zip_pairs(load(from), load(from + kWidth)));
      }
    }
  }

  // `count` whole rows of the cache as consecutive words.
  const float* stage_rows(const std::byte* rows, int first, int count) {
    const int64_t start = int64_t{first} * size_;
    if (kPerWord == 1 && job_.dtype == DType::kF32)
      return reinterpret_cast<const float*>(rows) + start;
    const int end = count * size_;
    float* staged = staged_;
    with_cache_type(job_.dtype, [=]<DType kType>() {
      const auto convert = [=](int i, const auto& read) {
        store(staged + i / kPerWord, kPerWord == 1 ? read(i) : to_pairs(read(i), read(i + kLanes)));
      };
      int i = 0;
      for (; i + kPerWord * kLanes <= end; i += kPerWord * kLanes) {
        convert(i, [=](int at) { return load_cached<kType>(rows, start + at); });
      }
      if (i == end) return;
      convert(i, [=](int at) {
        return at < end ? load_cached<kType>(rows, start + at, end - at) : Floats{};
      });
    });
    return staged;
  }

  // The values of two consecutive keys share a word.
  const float* stage_value_pairs(int first, int count) {
    const int size = size_;
    with_cache_type(job_.dtype, [=, values = job_.values, staged = staged_]<DType kType>() {
      for (int key = 0; key < count; key += 2) {
        // An odd last key stands in for its partner, whose weight is zero.
        const int64_t low = int64_t{first + key} * size, high = low + (key + 1 < count) * size;
        float* to = staged + key / 2 * size;
        int i = 0;
        for (; i + kLanes <= size; i += kLanes) {
          store(to + i, zip_pairs(load_cached<kType>(values, low + i),
                                  load_cached<kType>(values, high + i)));
        }
        if (i == size) continue;
        store(to + i, zip_pairs(load_cached<kType>(values, low + i, size - i),
                                load_cached<kType>(values, high + i, size - i)));
      }
    });
    return staged_;
  }

  // Memory is slow beside a staging loop, so rows are asked for during the products before it.
  OMNI_INLINE void fetch(const std::byte* rows, int64_t first, int count) const {
    for (int64_t at = first * row_bytes_; at < (first + count) * row_bytes_; at += 64)
      __builtin_prefetch(rows + at, 0, 2);
  }

  void score(int first, int count) {
    const float* keys = stage_rows(job_.keys, first, count);
    const int depth = size_ / kPerWord;
    for_each_tile(count, [&]<int kRows>(int key) {
      fetch(job_.values, first + key, kRows);
      fetch(job_.keys, first + kKeyBlock + key, kRows);
      Floats sums[kRows][kVectors] = {};
      multiply_tile<kFormat>(sums, keys + key * depth, depth, 1,
                             reinterpret_cast<const char*>(queries_), depth);
      store_tile(scores_ + key * kWidth, sums);
    });
  }

  void mask(int first, int count) {
    for (int key = 0; key < count; ++key) {
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        float* at = scores_ + key * kWidth + lane;
        store(at, load<Ints>(visible_ + lane) > first + key ? load(at) : splat(kMasked));
      }
    }
  }

  // Scores become weights, in place and in words.
  void weigh(int count) {
    for (int v = 0; v < kVectors; ++v) {
      float* column = scores_ + v * kLanes;
      Floats top = top_[v];
      for (int key = 0; key < count; ++key) top = max(top, load(column + key * kWidth));
      decay_[v] = exp2(top_[v] - top);
      Floats total = total_[v] * decay_[v];
      const auto weight = [&](int key) {
        if (key >= count) return Floats{};
        const Floats power = load(column + key * kWidth) - top;
        const Floats value = kPerWord == 1 ? exp2(power) : rough_exp2(power);
        total += value;
        return value;
      };
      for (int key = 0; key < count; key += kPerWord) {
        const Floats low = weight(key);
        store(column + key / kPerWord * kWidth,
              kPerWord == 1 ? low : zip_pairs(low, weight(key + 1)));
      }
      top_[v] = top;
      total_[v] = total;
    }
  }

  void mix(int first, int count) {
    const float* values =
        kPerWord == 1 ? stage_rows(job_.values, first, count) : stage_value_pairs(first, count);
    for_each_tile(size_, [&]<int kRows>(int i) {
      Floats sums[kRows][kVectors];
      OMNI_UNROLL
      for (int r = 0; r < kRows; ++r) {
        OMNI_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = load(outputs_ + (i + r) * kWidth + v * kLanes) * decay_[v];
      }
      multiply_tile<kFormat>(sums, values + i, 1, size_, reinterpret_cast<const char*>(scores_),
                             (count + kPerWord - 1) / kPerWord);
      store_tile(outputs_ + i * kWidth, sums);
    });
  }

  void store_outputs() {
    for (int lane = 0; lane < job_.count; ++lane) {
      const float factor = 1 / total_[lane / kLanes][lane % kLanes];
      float* output = job_.outputs[lane];
      for (int i = 0; i < size_; ++i) output[i] = outputs_[i * kWidth + lane] * factor;
    }
  }

  const AttentionJob& job_;
  const int size_;
  const int64_t row_bytes_ = cached_bytes(job_.dtype, size_);
  Floats top_[kVectors], total_[kVectors], decay_[kVectors];
  alignas(64) int32_t visible_[kWidth];
  alignas(64) float queries_[kMaxHead * kWidth];
  alignas(64) float outputs_[kMaxHead * kWidth];
  alignas(64) float scores_[kKeyBlock * kWidth];
  alignas(64) float staged_[kKeyBlock * kMaxHead + kLanes];
};

template <Dense kFormat, int kVectors = kDenseVectors>
void attend_tile(const AttentionJob& job) {
  if constexpr (kVectors > 1) {
    if (job.count <= kVectors / 2 * kLanes) return attend_tile<kFormat, kVectors / 2>(job);
  }
  QueryTile<kFormat, kVectors>(job).run();
}

void attend_many(const AttentionJob& job, [[maybe_unused]] bool pairs) {
  if constexpr (kHasPairs) {
    if (pairs) return attend_tile<Dense::kPairs>(job);
  }
  attend_tile<Dense::kFloat>(job);
}

}  // namespace
}  // namespace omni::cpu
