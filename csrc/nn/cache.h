// One sequence's keys and values, at a fixed address.
#pragma once

#include <span>

#include "ops/backend.h"

namespace omni::nn {

struct KvCache {
  CacheLayout layout;
  int capacity = 0;
  std::byte* data = nullptr;

  KvCache() = default;
  KvCache(Arena& arena, const CacheLayout& layout, int capacity)
      : layout(layout), capacity(capacity), data(arena.bytes(layout.bytes(capacity))) {}

  std::span<std::byte> bytes() const { return {data, static_cast<size_t>(layout.bytes(capacity))}; }

  // The table for `count` new rows from `first`, each seeing itself and what is before it. It is
  // in the stream's host scratch.
  std::span<CacheRow> causal_rows(Stream& s, int first, int count) const;
  // The same, with each seeing all of them.
  std::span<CacheRow> block_rows(Stream& s, int first, int count) const;

  // Takes the first `count` rows of a cache with the same layout and any capacity.
  void copy_from(Stream& s, const KvCache& other, int count) const;
  void move(Stream& s, std::span<const op::RowMove> moves, const Rope& rope = {},
            int turn = 0) const;
  // Moves `count` rows, which may overlap their destination. With RoPE the keys turn as far.
  void shift(Stream& s, int from, int to, int count, const Rope& rope = {}) const;
};

}  // namespace omni::nn
