#include "nn/cache.h"

#include "base/error.h"

namespace omni::nn {

std::span<CacheRow> KvCache::causal_rows(Stream& s, int first, int count) const {
  OMNI_REQUIRE(first + count <= capacity, kContextFull, first + count,
               " rows do not fit in a cache of ", capacity);
  const std::span<CacheRow> rows = s.host<CacheRow>(count);
  for (int index = first; index < first + count; ++index)
    rows[index - first] = {data, capacity, index, index, index + 1};
  return rows;
}

std::span<CacheRow> KvCache::block_rows(Stream& s, int first, int count) const {
  const std::span<CacheRow> rows = causal_rows(s, first, count);
  for (CacheRow& row : rows) row.visible = first + count;
  return rows;
}

void KvCache::copy_from(Stream& s, const KvCache& other, int count) const {
  OMNI_CHECK(count <= capacity && count <= other.capacity, "cannot copy ", count,
             " tokens from a KV cache of ", other.capacity, " to one of ", capacity);
  const int64_t row_bytes = layout.row_bytes();
  for (int64_t head = 0; head < 2 * layout.layers * layout.heads; ++head) {
    s.copy(data + head * capacity * row_bytes, other.data + head * other.capacity * row_bytes,
           count * row_bytes);
  }
}

void KvCache::move(Stream& s, std::span<const op::RowMove> moves, const Rope& rope,
                   int turn) const {
  if (moves.empty()) return;
  ScratchScope scope(s);
  s.run(op::Move{layout, data, capacity, s.upload(moves), rope, turn});
}

void KvCache::shift(Stream& s, int from, int to, int count, const Rope& rope) const {
  if (from == to) return;
  OMNI_REQUIRE(to + count <= capacity, kContextFull, to + count, " rows do not fit in a cache of ",
               capacity);
  ScratchScope scope(s);
  const std::span<op::RowMove> moves = s.host<op::RowMove>(count);
  for (int i = 0; i < count; ++i) {
    const int row = to < from ? i : count - 1 - i;
    moves[i] = {from + row, to + row};
  }
  move(s, moves, rope, rope.frequencies ? to - from : 0);
}

}  // namespace omni::nn
