// Which kernels run an op, and in what shape. That depends on sizes and types alone, never on what
// is in the card's memory, so that a step launches the same each time.
#pragma once

#include "cuda/host/queue.h"
#include "ops/backend.h"

namespace omni::cuda {

struct Dispatch {
  const Kernels& kernels;
  Queue& queue;
  Arena& scratch;  // released after the op
  Precision precision;
  int multiprocessors;

  void operator()(const op::Linear& op) const;
  void operator()(const op::Normalize& op) const;
  void operator()(const op::Combine& op) const;
  void operator()(const op::Swiglu& op) const;
  void operator()(const op::Gather& op) const;
  void operator()(const op::Append& op) const;
  void operator()(const op::Attend& op) const;
  void operator()(const op::Move& op) const;
  void operator()(const op::SampleSpeech& op) const;
  void operator()(const op::HarmonicSource& op) const;
  void operator()(const op::Stft& op) const;
  void operator()(const op::InverseStft& op) const;
};

// A thread for each of `count` items.
inline Shape spread(int64_t count, int shared_bytes = 0) {
  return {divide_up(count, kElementThreads), 1, 1, kElementThreads, shared_bytes};
}

// Whether each row can be read four floats at a time.
inline bool has_aligned_rows(Tensor x) { return address(x.data) % 16 == 0 && x.stride % 4 == 0; }

}  // namespace omni::cuda
