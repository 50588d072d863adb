#include "base/arena.h"

#include <algorithm>

namespace omni {

std::byte* Arena::bytes(size_t count) {
  count = (count + kAlignment - 1) / kAlignment * kAlignment;
  Mark at = mark_;
  while (at.chunk < chunks_.size() && at.offset + count > chunks_[at.chunk].size) {
    at = {at.chunk + 1, 0};
  }
  if (at.chunk == chunks_.size()) reserve(std::max(count, chunk_bytes_));
  mark_ = {at.chunk, at.offset + count, mark_.total + count};
  peak_bytes_ = std::max(peak_bytes_, mark_.total);
  return chunks_[at.chunk].memory.get() + at.offset;
}

void Arena::reserve(size_t bytes) { chunks_.push_back({allocator_->allocate(bytes), bytes}); }

size_t Arena::reserved_bytes() const {
  size_t total = 0;
  for (const Chunk& chunk : chunks_) total += chunk.size;
  return total;
}

}  // namespace omni
