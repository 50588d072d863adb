// Attention for many queries in 16-bit integers. It is laid out as attend_many.h is, with a query
// in each lane.
//
// Every query, key and value has a scale of its own. A value's is a power of two, which goes into
// the exponent of its weight, so that the weighted sum of a block of values is one of integers.
#pragma once

#include "cpu/kernels/cached.h"
#include "cpu/kernels/shorts.h"

namespace omni::cpu {
namespace {

class ShortAttention {
 public:
  explicit ShortAttention(const AttentionJob& job) : job_(job), size_(job.head_size) {}

  [[gnu::flatten]] void run() {
    const int tiles = (job_.count + kWidth - 1) / kWidth;
    int most = 0;
    for (int t = 0; t < tiles; ++t) {
      load_queries(tiles_[t], t * kWidth);
      most = tiles_[t].most > most ? tiles_[t].most : most;
    }
    for (int first = 0; first < most; first += kKeys) {
      with_cache_type(job_.dtype, [&]<DType kType>() {
        stage_keys<kType>(first, smaller(kKeys, most - first));
        stage_values<kType>(first, smaller(kKeys, most - first));
      });
      fetched_ = (first + kKeys) * row_bytes_;
      fetch_end_ = smaller(first + 2 * kKeys, most) * row_bytes_;
      fetch_lines_ = row_bytes_ * kTileRows / 64 / tiles + 1;
      for (int t = 0; t < tiles; ++t) {
        if (first >= tiles_[t].most) continue;
        job_.count - t* kWidth > kLanes ? add_block<2>(tiles_[t], first)
                                        : add_block<1>(tiles_[t], first);
      }
    }
    for (int query = 0; query < job_.count; ++query) {
      const Tile& tile = tiles_[query / kWidth];
      const int lane = query % kWidth;
      const float factor = 1 / tile.total[lane / kLanes][lane % kLanes];
      float* output = job_.outputs[query];
      for (int i = 0; i < size_; ++i) output[i] = tile.outputs[i * kWidth + lane] * factor;
    }
  }

 private:
  static constexpr int kWidth = 2 * kLanes;
  // A block's weighted sum fits 32 bits, since 60 * 2^13 * 2^12 does.
  static constexpr int kKeys = 60, kWeightBits = 13, kValueBits = 12;

  struct Tile {
    Floats scale[2], top[2], total[2];
    Ints visible[2];
    int fewest, most;                                    // of `visible`
    alignas(64) int32_t queries[kMaxHead / 2 * kWidth];  // pairs of neighbours
    alignas(64) float outputs[kMaxHead * kWidth];
  };

  static float power_of_two(int exponent) {
    return __builtin_bit_cast(float, (exponent + 127) << 23);
  }
  // The least e for which 2^e exceeds `size`, within a range that keeps every scale normal.
  static int exponent_above(float size) {
    const int exponent = (__builtin_bit_cast(int32_t, size) >> 23 & 255) - 126;
    return exponent < -40 ? -40 : smaller(exponent, 100);
  }

  void load_queries(Tile& tile, int first) {
    tile.fewest = job_.visible[first];
    tile.most = 0;
    for (int lane = 0; lane < kWidth; ++lane) {
      const int query = smaller(first + lane, job_.count - 1), visible = job_.visible[query];
      const float* values = job_.queries[query];
      int32_t pairs[kMaxHead / 2];
      const auto read = [&](int i) { return load_some(values + i, size_ - i); };
      const float scale = round_to_shorts(read, size_, pairs);
      for (int i = 0; i < depth_; ++i) tile.queries[i * kWidth + lane] = pairs[i];
      tile.scale[lane / kLanes][lane % kLanes] = scale * kLog2E / __builtin_sqrtf(size_);
      tile.visible[lane / kLanes][lane % kLanes] = visible;
      tile.fewest = smaller(tile.fewest, visible);
      tile.most = visible > tile.most ? visible : tile.most;
    }
    tile.top[0] = tile.top[1] = splat(kMasked);
    tile.total[0] = tile.total[1] = Floats{};
    __builtin_memset(tile.outputs, 0, size_ * kWidth * sizeof(float));
  }

  template <DType kType>
  auto row_reader(const std::byte* rows, int64_t row) const {
    return [from = rows + row * row_bytes_, size = size_](int i) {
      return load_cached<kType>(from, i, size - i);
    };
  }

  template <DType kType>
  void stage_keys(int first, int count) {
    for (int key = 0; key < count; ++key)
      key_scales_[key] =
          round_to_shorts(row_reader<kType>(job_.keys, first + key), size_, keys_ + key * depth_);
  }

  template <DType kType>
  void stage_values(int first, int count) {
    const int size = size_;
    for (int key = 0; key < count; key += 2) {
      // An odd last key stands in for its partner, whose weight is zero.
      const auto low = row_reader<kType>(job_.values, first + key);
      const auto high = row_reader<kType>(job_.values, first + smaller(key + 1, count - 1));
      Floats peaks[2] = {};
      for (int i = 0; i < size; i += kLanes) {
        peaks[0] = max(peaks[0], abs(low(i)));
        peaks[1] = max(peaks[1], abs(high(i)));
      }
      Floats inverses[2];
      for (int k = 0; k < 2; ++k) {
        const int exponent = exponent_above(max_lane(peaks[k])) - kValueBits;
        value_exponents_[key + k] = exponent;
        inverses[k] = splat(value_inverses_[key + k] = power_of_two(-exponent));
      }
      for (int i = 0; i < size; i += kLanes) {
        store(values_ + key / 2 * size + i, zip_shorts(round_to_ints(low(i) * inverses[0]),
                                                       round_to_ints(high(i) * inverses[1])));
      }
    }
  }

  // Memory is slow beside a staging loop, so the next block is asked for during the products.
  void fetch_some() {
    for (int line = 0; line < fetch_lines_ && fetched_ < fetch_end_; ++line, fetched_ += 64) {
      __builtin_prefetch(job_.keys + fetched_, 0, 2);
      __builtin_prefetch(job_.values + fetched_, 0, 2);
    }
  }

  template <int kVectors>
  void add_block(Tile& tile, int first) {
    const int count = smaller(kKeys, tile.most - first);
    score<kVectors>(tile, count);
    if (first + count > tile.fewest) mask<kVectors>(tile, first, count);
    Floats decay[kVectors], gain[kVectors];
    for (int v = 0; v < kVectors; ++v) weigh(tile, v, count, decay[v], gain[v]);
    mix<kVectors>(tile, count, decay, gain);
  }

  template <int kVectors>
  void score(const Tile& tile, int count) {
    for_each_tile(count, [&]<int kRows>(int key) {
      fetch_some();
      Ints sums[kRows][kVectors] = {};
      multiply_shorts(sums, keys_ + key * depth_, depth_, 1, tile.queries, depth_);
      OMNI_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(key_scales_[key + r]), shift = splat(value_exponents_[key + r]);
        OMNI_UNROLL
        for (int v = 0; v < kVectors; ++v)
          scores_[key + r][v] = fma(to_floats(sums[r][v]), tile.scale[v] * scale, shift);
      }
    });
  }

  template <int kVectors>
  void mask(const Tile& tile, int first, int count) {
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kVectors; ++v)
        scores_[key][v] = tile.visible[v] > first + key ? scores_[key][v] : splat(kMasked);
    }
  }

  // The block's own best score gets the largest weight, so that a far better one in another block
  // does not round these to nothing. `gain` then brings the block to the scale of the outputs.
  void weigh(Tile& tile, int v, int count, Floats& decay, Floats& gain) {
    if (count % 2) scores_[count][v] = splat(kMasked);
    Floats tops[2] = {splat(kMasked), splat(kMasked)}, totals[2] = {};
    for (int key = 0; key < count; key += 2) {
      OMNI_UNROLL
      for (int k = 0; k < 2; ++k) tops[k] = max(tops[k], scores_[key + k][v]);
    }
    const Floats base = max(tops[0], tops[1]) - kWeightBits;
    for (int key = 0; key < count; key += 2) {
      Ints weights[2];
      OMNI_UNROLL
      for (int k = 0; k < 2; ++k) {
        const Floats weight = rough_exp2(scores_[key + k][v] - base);
        totals[k] = fma(weight, splat(value_inverses_[key + k]), totals[k]);
        weights[k] = round_to_ints(weight);
      }
      weights_[key / 2][v] = zip_shorts(weights[0], weights[1]);
    }
    const Floats top = max(tile.top[v], base);
    decay = exp2(tile.top[v] - top);
    gain = exp2(base - top);
    tile.top[v] = top;
    tile.total[v] = fma(tile.total[v], decay, (totals[0] + totals[1]) * gain);
  }

  template <int kVectors>
  void mix(Tile& tile, int count, Floats (&decay)[kVectors], Floats (&gain)[kVectors]) {
    for_each_tile(size_, [&]<int kRows>(int i) {
      Ints sums[kRows][kVectors] = {};
      multiply_shorts(sums, values_ + i, 1, size_, weights_, (count + 1) / 2);
      keep_in_memory(decay), keep_in_memory(gain);  // since the sums need every register
      OMNI_UNROLL
      for (int r = 0; r < kRows; ++r) {
        OMNI_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* at = tile.outputs + (i + r) * kWidth + v * kLanes;
          store(at, fma(load(at), decay[v], to_floats(sums[r][v]) * gain[v]));
        }
      }
    });
  }

  const AttentionJob& job_;
  const int size_, depth_ = (size_ + 1) / 2;
  const int64_t row_bytes_ = cached_bytes(job_.dtype, size_);
  int64_t fetched_, fetch_end_;
  int fetch_lines_;
  Tile tiles_[kMaxPanelWidth / kWidth];
  Floats scores_[kKeys][2];
  Ints weights_[kKeys / 2][2];  // of two keys in a word
  float key_scales_[kKeys], value_exponents_[kKeys], value_inverses_[kKeys];
  alignas(64) int32_t keys_[kKeys * kMaxHead / 2 + kLanes];    // pairs of neighbours
  alignas(64) int32_t values_[kKeys / 2 * kMaxHead + kLanes];  // of two keys in a word
};

void attend_shorts(const AttentionJob& job) { ShortAttention(job).run(); }

}  // namespace
}  // namespace omni::cpu
