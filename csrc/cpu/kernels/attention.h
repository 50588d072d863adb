// Attention with a running softmax over blocks of keys.
#pragma once

#include "cpu/kernels/dense.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

constexpr int kMaxHead = 256;
constexpr int kKeyBlock = 48;
constexpr float kMasked = -1e30f;

// kLanes values of a run of Q8_0 blocks, from element `at`.
OMNI_INLINE Floats load_block_part(const std::byte* blocks, uint64_t at) {
  const std::byte* block = blocks + at / 32 * 34;
  return load_signed_bytes(block + 2 + at % 32) * load_halves(block)[0];
}

// Up to kLanes values of a cache, from element `at`.
OMNI_INLINE Floats load_cached(DType dtype, const std::byte* rows, int64_t at, int count) {
  if (dtype == DType::kF32) return load_some(reinterpret_cast<const float*>(rows) + at, count);
  if (dtype == DType::kQ8_0) return load_block_part(rows, at);
  return load_some_halves(reinterpret_cast<const uint16_t*>(rows) + at, count);
}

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
    const auto read = [&](int i) {
      return i < end ? load_cached(job_.dtype, rows, start + i, end - i) : Floats{};
    };
    for (int i = 0; i < end; i += kPerWord * kLanes) {
      store(staged_ + i / kPerWord, kPerWord == 1 ? read(i) : to_pairs(read(i), read(i + kLanes)));
    }
    return staged_;
  }

  // The values of two consecutive keys share a word.
  const float* stage_value_pairs(int first, int count) {
    for (int key = 0; key < count; key += 2) {
      for (int i = 0; i < size_; i += kLanes) {
        const auto read = [&](int row) {
          if (row >= count) return Floats{};
          return load_cached(job_.dtype, job_.values, int64_t{first + row} * size_ + i, size_ - i);
        };
        store(staged_ + key / 2 * size_ + i, zip_pairs(read(key), read(key + 1)));
      }
    }
    return staged_;
  }

  void score(int first, int count) {
    const float* keys = stage_rows(job_.keys, first, count);
    const int depth = size_ / kPerWord;
    for_each_tile(count, [&]<int kRows>(int key) {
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
        const Floats value = key < count ? exp2(load(column + key * kWidth) - top) : Floats{};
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

// Lanes run along the head. A block of keys stays in the first cache while each query reads it.
template <typename Load>
OMNI_INLINE void attend_along_heads(const AttentionJob& job, const Load& load_row) {
  constexpr int kRun = 4;  // keys or vectors that are summed side by side
  const int size = job.head_size;
  const float scale = kLog2E / __builtin_sqrtf(size);
  float tops[kFewQueries], totals[kFewQueries] = {};
  alignas(64) float weights[kKeyBlock];
  int most = 0;
  for (int q = 0; q < job.count; ++q) {
    tops[q] = kMasked;
    most = job.visible[q] > most ? job.visible[q] : most;
    __builtin_memset(job.outputs[q], 0, size * sizeof(float));
  }
  for (int first = 0; first < most; first += kKeyBlock) {
    for (int q = 0; q < job.count; ++q) {
      const int count = smaller(kKeyBlock, job.visible[q] - first);
      if (count <= 0) continue;
      for (int key = 0; key < count; key += kRun) {
        Floats sums[kRun] = {};
        for (int i = 0; i < size; i += kLanes) {
          const Floats query = load(job.queries[q] + i);
          const Floats biased = job.distances ? query + load(job.key_bias + i) : query;
          OMNI_UNROLL
          for (int n = 0; n < kRun; ++n) {
            const int64_t row = first + smaller(key + n, count - 1);
            sums[n] = fma(biased, load_row(job.keys, row * size + i), sums[n]);
            if (!job.distances) continue;
            sums[n] = fma(query + load(job.distance_bias + i),
                          load(job.distances[q] - row * job.distance_stride + i), sums[n]);
          }
        }
        OMNI_UNROLL
        for (int n = 0; n < kRun; ++n) weights[key + n] = sum_lanes(sums[n]) * scale;
      }
      for (int key = count; key < kKeyBlock; ++key) weights[key] = kMasked;

      Floats top = splat(tops[q]), total = {};
      for (int key = 0; key < kKeyBlock; key += kLanes) top = max(top, load(weights + key));
      top = splat(max_lane(top));
      for (int key = 0; key < kKeyBlock; key += kLanes) {
        store(weights + key, exp2(load(weights + key) - top));
        total += load(weights + key);
      }
      const Floats decay = exp2(tops[q] - top);
      tops[q] = top[0];
      totals[q] = totals[q] * decay[0] + sum_lanes(total);

      for (int i = 0; i < size; i += kRun * kLanes) {
        Floats sums[kRun] = {};
        for (int key = 0; key < count; ++key) {
          const int64_t at = int64_t{first + key} * size + i;
          OMNI_UNROLL
          for (int n = 0; n < kRun; ++n) {
            sums[n] = fma(splat(weights[key]), load_row(job.values, at + n * kLanes), sums[n]);
          }
        }
        OMNI_UNROLL
        for (int n = 0; n < kRun; ++n) {
          float* output = job.outputs[q] + i + n * kLanes;
          store(output, fma(load(output), decay, sums[n]));
        }
      }
    }
  }
  for (int q = 0; q < job.count; ++q) {
    for (int i = 0; i < size; i += kLanes)
      store(job.outputs[q] + i, load(job.outputs[q] + i) / totals[q]);
  }
}

void attend_few(const AttentionJob& job) {
  if (job.dtype == DType::kF32) {
    attend_along_heads(job, [](const std::byte* rows, int64_t at) { return load(rows + 4 * at); });
  } else if (job.dtype == DType::kQ8_0) {
    attend_along_heads(job,
                       [](const std::byte* rows, int64_t at) { return load_block_part(rows, at); });
  } else {
    attend_along_heads(
        job, [](const std::byte* rows, int64_t at) { return load_halves(rows + 2 * at); });
  }
}

}  // namespace
}  // namespace omni::cpu
