// Flash attention on tensor cores over a narrow cache. A warp keeps 16 queries, their scores and
// their results in registers while keys and values stream through two stages of shared memory.
// Masks come from the row table, so one launch serves any length of cache.
#include "cuda/kernels/heads.h"

namespace omni::cuda {

// Blocks are [queries, cache heads * sequences, splits]. Lane 4g + t has queries g and g + 8.
template <int kSize, DType kType>
struct FlashBlock {
  static constexpr int kSteps = divide_up(kSize, 16), kPitch = flash_pitch(kSize);
  static constexpr int kTileHalves = kFlashKeys * kPitch;

  struct Query {
    int row, head;
  };
  using Scores = float[kFlashKeys / 8][4];
  using Sums = float[2 * kSteps][4];

  static OMNI_DEVICE int group_size(const op::Attend& op) {
    return op.q.columns / (kSize * op.layout.heads);
  }
  static OMNI_DEVICE int queries_left(const op::Attend& op) {
    return op.q.rows / op.sequences * group_size(op) - blockIdx.x * kFlashQueries;
  }
  // Past the last query it is that one again.
  static OMNI_DEVICE Query query(const op::Attend& op, int local) {
    const int index = blockIdx.x * kFlashQueries + lesser(local, queries_left(op) - 1);
    const int group = group_size(op), slot = blockIdx.y;
    return {index / group * op.sequences + slot / op.layout.heads,
            slot % op.layout.heads * group + index % group};
  }
  static OMNI_DEVICE int own_query(int upper) {
    return 16 * warp_index() + lane_index() / 4 + 8 * upper;
  }
  // Keys, then values.
  static OMNI_DEVICE uint16_t* stage(int tile) {
    return dynamic_shared<uint16_t>() + tile % 2 * 2 * kTileHalves;
  }

  // Eight values of a row. Halves arrive later; bytes are widened on the way.
  static OMNI_DEVICE void fetch_piece(uint16_t* to, const std::byte* rows, int key, int column,
                                      bool present) {
    constexpr int kRowBytes = CacheLayout{kType, 1, 1, kSize}.row_bytes();
    if constexpr (kType == DType::kF16) {
      copy_async(to, present ? rows + key * kRowBytes + 2 * column : rows, present);
    } else {
      Vector<float, 8> values = {};
      if (present) values = read_cached<kType, 8>(rows + key * kRowBytes, column);
      Vector<uint32_t, 4> halves;
      OMNI_UNROLL
      for (int i = 0; i < 4; ++i)
        halves.at[i] = pack_halves(values.at[2 * i], values.at[2 * i + 1]);
      store(to, halves);
    }
  }

  // Zeros stand for keys from `end` on, and pad a head of 72 to 80.
  static OMNI_DEVICE void fetch(const std::byte* keys, const std::byte* values, int tile, int end) {
    constexpr int kPieces = 2 * kSteps;
    OMNI_UNROLL
    for (int first = 0; first < kFlashKeys * kPieces; first += kFlashThreads) {
      const int index = first + thread_index(), local = index / kPieces;
      const int key = tile * kFlashKeys + local, column = index % kPieces * 8;
      const bool present = key < end && column < kSize;
      uint16_t* to = stage(tile) + local * kPitch + column;
      fetch_piece(to, keys, key, column, present);
      fetch_piece(to + kTileHalves, values, key, column, present);
    }
    commit_copies();
  }

  static OMNI_DEVICE void read_queries(const op::Attend& op, uint32_t (&q)[kSteps][4]) {
    OMNI_UNROLL
    for (int upper = 0; upper < 2; ++upper) {
      const Query own = query(op, own_query(upper));
      const float* from = row_of(op.q, own.row) + own.head * kSize + lane_index() % 4 * 2;
      OMNI_UNROLL
      for (int piece = 0; piece < 2 * kSteps; ++piece) {
        q[piece / 2][piece % 2 * 2 + upper] =
            8 * piece < kSize ? pack_halves(from[8 * piece], from[8 * piece + 1]) : 0;
      }
    }
  }

  static OMNI_DEVICE void score(const uint32_t (&q)[kSteps][4], const uint16_t* keys,
                                Scores& scores) {
    const int lane = lane_index();
    keys += (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
    OMNI_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      OMNI_UNROLL
      for (int strip = 0; strip < kFlashKeys / 16; ++strip) {
        uint32_t b[4];
        load_matrices(b, keys + 16 * (strip * kPitch + step));
        mma(scores[2 * strip], q[step], b[0], b[1]);
        mma(scores[2 * strip + 1], q[step], b[2], b[3]);
      }
    }
  }

  // One query's scores become weights. It sees the tile's first `visible` keys. `top` is in powers
  // of two, and `total` is only this lane's share.
  static OMNI_DEVICE void weigh(int upper, int visible, Scores& scores, float& top, float& total,
                                Sums& sums) {
    const float scale = 1.44269504f / sqrtf(kSize), before = top;
    OMNI_UNROLL
    for (int i = 0; i < kFlashKeys / 4; ++i) {
      float& value = scores[i / 2][2 * upper + i % 2];
      value = i / 2 * 8 + lane_index() % 4 * 2 + i % 2 < visible ? value * scale : -INFINITY;
      top = fmaxf(top, value);
    }
    top = warp_max<4>(top);
    const float rescale = exp2f(before - top);
    total *= rescale;
    OMNI_UNROLL
    for (int i = 0; i < kFlashKeys / 4; ++i) {
      float& value = scores[i / 2][2 * upper + i % 2];
      total += value = exp2f(value - top);
    }
    OMNI_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) sums[i / 2][2 * upper + i % 2] *= rescale;
  }

  // Two neighbouring results of mma have the layout of one A operand.
  static OMNI_DEVICE void mix(const Scores& weights, const uint16_t* values, Sums& sums) {
    values += lane_index() % 16 * kPitch + lane_index() / 16 * 8;
    OMNI_UNROLL
    for (int strip = 0; strip < kFlashKeys / 16; ++strip) {
      uint32_t a[4];
      OMNI_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float (&four)[4] = weights[2 * strip + i / 2];
        a[i] = pack_halves(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      }
      OMNI_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        uint32_t b[4];
        load_matrices_transposed(b, values + 16 * (strip * kPitch + step));
        mma(sums[2 * step], a, b[0], b[1]);
        mma(sums[2 * step + 1], a, b[2], b[3]);
      }
    }
  }

  static OMNI_DEVICE void write(const FlashAttention& flash, int upper, float top, float total,
                                const Sums& sums) {
    const op::Attend& op = flash.op;
    total = warp_sum<4>(total);
    if (own_query(upper) >= queries_left(op)) return;
    const Query own = query(op, own_query(upper));
    float* to = row_of(op.y, own.row) + own.head * kSize;
    float factor = 1;
    if (flash.splits == 1) {
      factor = 1 / total;
    } else {
      const int64_t row = int64_t{blockIdx.z} * op.q.rows + own.row;
      to = flash.partials + (row * (op.q.columns / kSize) + own.head) * (kSize + 2);
      if (lane_index() % 4 < 2) to[kSize + lane_index() % 4] = lane_index() % 4 ? total : top;
    }
    OMNI_UNROLL
    for (int i = 0; i < kSize / 4; ++i) {
      to[i / 2 * 8 + lane_index() % 4 * 2 + i % 2] = factor * sums[i / 2][2 * upper + i % 2];
    }
  }

  static OMNI_DEVICE void run(const FlashAttention& flash) {
    const op::Attend& op = flash.op;
    const auto visible_to = [&](int local) { return op.rows[query(op, local).row].visible; };
    const int end = warp_max(greater(visible_to(lane_index()), visible_to(lane_index() + kWarp)));
    const int visible[2] = {visible_to(own_query(0)), visible_to(own_query(1))};
    const int tiles = divide_up(end, kFlashKeys), share = divide_up(tiles, flash.splits);
    const int first = blockIdx.z * share, last = lesser(first + share, tiles);
    const CacheRow& place = op.rows[query(op, 0).row];
    const int head = blockIdx.y % op.layout.heads;
    const std::byte* keys = head_rows(op.layout, place, op.layer, 0, head);
    const std::byte* values = head_rows(op.layout, place, op.layer, 1, head);
    if (first < last) fetch(keys, values, first, end);

    const bool has_queries = 16 * warp_index() < queries_left(op);  // otherwise it only fetches
    uint32_t q[kSteps][4];
    read_queries(op, q);
    float tops[2] = {kLowest, kLowest}, totals[2] = {};
    Sums sums = {};
    for (int tile = first; tile < last; ++tile) {
      wait_copies<0>();
      sync_block();  // also: every warp has left the stage that is filled next
      if (tile + 1 < last) fetch(keys, values, tile + 1, end);
      if (!has_queries) continue;
      Scores scores = {};
      score(q, stage(tile), scores);
      OMNI_UNROLL
      for (int upper = 0; upper < 2; ++upper) {
        weigh(upper, visible[upper] - tile * kFlashKeys, scores, tops[upper], totals[upper], sums);
      }
      mix(scores, stage(tile) + kTileHalves, sums);
    }
    if (!has_queries) return;
    OMNI_UNROLL
    for (int upper = 0; upper < 2; ++upper) write(flash, upper, tops[upper], totals[upper], sums);
  }
};

#define OMNI_FLASH_ATTENTION(size, type)                                      \
  OMNI_KERNEL(flash_attention_##size##_##type, FlashAttention, kFlashThreads, \
              FlashBlock<size, DType::k##type>::run)
OMNI_FLASH_SHAPES(OMNI_FLASH_ATTENTION)

// A thread for each element of the result.
OMNI_DEVICE void merge_attention(const FlashAttention& flash) {
  const Tensor& y = flash.op.y;
  const int size = flash.op.layout.head_size;
  const int64_t index = grid_thread(), count = int64_t{y.rows} * y.columns;
  if (index >= count) return;
  const int64_t split_floats = count / size * (size + 2);
  const float* partial = flash.partials + index / size * (size + 2);
  const int column = index % size;
  float top = kLowest, total = 0, sum = 0;
  for (int split = 0; split < flash.splits; ++split) {
    top = fmaxf(top, partial[split * split_floats + size]);
  }
  for (int split = 0; split < flash.splits; ++split, partial += split_floats) {
    const float weight = exp2f(partial[size] - top);
    total += weight * partial[size + 1];
    sum += weight * partial[column];
  }
  row_of(y, index / y.columns)[index % y.columns] = sum / total;
}
OMNI_KERNEL(merge_attention, FlashAttention, kElementThreads, merge_attention)

}  // namespace omni::cuda
