#include "nn/cache.h"

#include "base/error.h"

namespace omni::nn {

std::vector<CacheRow> KvCache::causal_rows(int first, int count) const {
  OMNI_REQUIRE(first + count <= capacity, kContextFull, first + count,
               " rows do not fit in a cache of ", capacity);
  std::vector<CacheRow> rows;
  for (int index = first; index < first + count; ++index) {
    rows.push_back({data, capacity, index, index, index + 1});
  }
  return rows;
}

std::vector<CacheRow> KvCache::block_rows(int first, int count) const {
  std::vector<CacheRow> rows = causal_rows(first, count);
  for (CacheRow& row : rows) row.visible = first + count;
  return rows;
}

void KvCache::move(Stream& s, const std::vector<op::RowMove>& moves, const Rope& rope,
                   int turn) const {
  if (moves.empty()) return;
  ScratchScope scope(s);
  s.run(op::Move{layout, data, capacity, s.upload(moves), rope, turn});
}

void KvCache::shift(Stream& s, int from, int to, int count, const Rope& rope) const {
  if (from == to) return;
  OMNI_REQUIRE(to + count <= capacity, kContextFull, to + count, " rows do not fit in a cache of ",
               capacity);
  std::vector<op::RowMove> moves;
  for (int i = 0; i < count; ++i) {
    const int row = to < from ? i : count - 1 - i;
    moves.push_back({from + row, to + row});
  }
  move(s, moves, rope, rope.frequencies ? to - from : 0);
}

}  // namespace omni::nn
