// Launches on their way to one CUDA stream, singly or as graphs.
//
// A recorded step is known by its launches themselves: every kernel, size and argument. So a graph
// runs only where it would do exactly what was asked, and no key can leave one stale.
#pragma once

#include <cstring>
#include <list>
#include <vector>

#include "cuda/host/kernels.h"

namespace omni::cuda {

// Blocks have one dimension.
struct Shape {
  int64_t x = 1, y = 1, z = 1;
  int threads;
  int shared_bytes = 0;
};

class Queue {
 public:
  explicit Queue(std::shared_ptr<Card> card);
  ~Queue() { card_->busy_streams -= is_busy_; }

  template <typename Parameters>
  void launch(Kernel<Parameters> kernel, const Shape& shape, Parameters parameters) {
    static_assert(sizeof parameters <= sizeof(Launch::parameters));
    if (shape.x * shape.y * shape.z == 0) return;
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&parameters);  // otherwise equal steps may differ, and run singly
#endif
    Launch& added = pending_.emplace_back(Launch{kernel.function, shape});
    std::memcpy(added.parameters, &parameters, sizeof parameters);
    if (!recording) flush();
  }

  // Sends what has been recorded, and returns the stream for whatever comes after that.
  Handle flush();
  // Flushes, and waits until the stream has done everything.
  void wait();
  void discard() { pending_.clear(); }

  // While this is set, launches wait for `flush`.
  bool recording = false;

 private:
  struct Launch {
    Handle function;
    Shape shape;
    alignas(8) std::byte parameters[192] = {};
  };
  struct Step {
    std::vector<Launch> launches;
    Card::Owned graph;  // from its second occurrence on
    bool was_tried = false;
  };

  void send(Launch& launch) const;
  void flush_singly();
  void remember();
  Card::Owned capture(std::vector<Launch>& launches);

  std::shared_ptr<Card> card_;
  Card::Owned stream_;
  bool is_busy_ = false;
  std::vector<Launch> pending_;
  std::list<Step> steps_;  // the latest first
  size_t kept_launches_ = 0, most_launches_;
};

}  // namespace omni::cuda
