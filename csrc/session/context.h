// The decoder's cache, and the rows that wait to enter it. Rows wait until a draw, a hand-over or a
// cut needs them, so that one pass over the weights serves as many as it can.
#pragma once

#include "session/archive.h"
#include "session/steps.h"

namespace omni {

class Context {
 public:
  // Bounds a pass's scratch, and the work that an interruption loses.
  static constexpr int kPassRows = 288;

  struct Wanted {
    bool logits = false;  // of the last row fed
    int hidden_rows = 0;  // of the last rows fed
    int leave = 0;        // rows at the end of the queue that go on waiting
    bool interruptible = true;
  };

  explicit Context(const Model& model) : model_(model), arena_(model.backend()) {}

  // Makes room for at least `rows`. Growing empties the context.
  void reserve(int rows);
  int capacity() const { return capacity_; }
  const nn::KvCache& cache() const { return cache_; }

  int length() const { return keys_.size() + queue_.size(); }
  int fed_rows() const { return keys_.size(); }
  // Row::key of every row, the waiting ones too.
  std::vector<int64_t> keys() const;

  void push(Token token) { queue_.push_back({token}); }
  void push(std::span<const Row> rows) { queue_.insert(queue_.end(), rows.begin(), rows.end()); }
  // Makes `rows` the whole context, keeping the longest start of the cache that is among its first
  // `reusable` rows.
  void assign(std::span<const Row> rows, int reusable);
  void truncate(int length);

  // Runs the encoders that waiting rows need.
  Steps encode(bool interruptible = true);
  Steps flush(Wanted wanted);
  // Puts `rows` in place of [start, start + count). Later rows move, and are not recomputed. All
  // but the last `leave` rows are fed first.
  Steps replace(int start, int count, std::span<const Row> rows = {}, int leave = 0);

  // Waiting rows must have been encoded.
  void fields(Archive& archive);

  std::vector<float> logits, hidden;
  int pass_rows = kPassRows;  // at most

 private:
  const Model& model_;
  Arena arena_;
  nn::KvCache cache_;
  int capacity_ = 0;
  std::vector<int64_t> keys_;
  std::vector<Row> queue_;
};

}  // namespace omni
