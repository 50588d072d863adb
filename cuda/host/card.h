// One GPU: its context, its memory, and the way to call the driver about it from any thread.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "base/arena.h"
#include "cuda/host/library.h"

namespace omni::cuda {

struct CardInfo {
  int index = 0;
  std::string name;
  int major = 0, minor = 0;  // of its compute capability
  int multiprocessors = 0;
  int is_integrated = 0;   // whether its memory is the host's
  int driver_version = 0;  // 12040 for CUDA 12.4
};

// Since the card was opened.
struct Counters {
  std::atomic<size_t> held_bytes = 0, peak_bytes = 0;  // in the driver's pages
  std::atomic<int64_t> allocations = 0, captures = 0, waits = 0;
  std::atomic<int64_t> overlapped_waits = 0;  // for one stream, while another had work under way
  std::atomic<int64_t> new_steps = 0;         // long enough for a graph, but not seen before
  std::atomic<int64_t> single_launches = 0, replayed_launches = 0;
};

inline Address address(const void* device) { return reinterpret_cast<Address>(device); }

// What an allocation takes: the driver hands out pages of 2 MiB, and lets small ones share a page.
size_t footprint(size_t bytes);

int count_cards(const Driver& driver);

class Card : public std::enable_shared_from_this<Card> {
 public:
  Card(const Driver& driver, int index);
  // A stand-in for a rehearsal. It counts memory that it does not have, and its calls do nothing.
  explicit Card(CardInfo info) : info_(std::move(info)) {}
  ~Card();

  const CardInfo& info() const { return info_; }
  const Driver& driver() const { return driver_; }
  bool is_stand_in() const { return context_ == nullptr; }
  size_t free_bytes() const { return memory().first; }
  size_t total_bytes() const { return memory().second; }

  // Returns the status. The caller's own context, if it has one, is current again afterwards.
  template <typename Function, typename... Arguments>
  int attempt(Function Driver::* function, Arguments... arguments) const {
    if (is_stand_in()) return kSuccess;
    if (const int status = driver_.cuCtxPushCurrent_v2.pointer(context_)) return status;
    const int status = (driver_.*function).pointer(arguments...);
    Handle left;
    driver_.cuCtxPopCurrent_v2.pointer(&left);
    return status;
  }
  template <typename Function, typename... Arguments>
  void call(Function Driver::* function, Arguments... arguments) const {
    driver_.check(attempt(function, arguments...), (driver_.*function).name);
  }

  // A handle that keeps the card open, and that `destroy` ends.
  using Owned = std::shared_ptr<void>;
  Owned own(Handle handle, DriverFunction<int(Handle)> Driver::* destroy);
  Owned open_stream();

  // Zeroed. Releasing it waits for whatever the card is doing.
  Buffer allocate(size_t bytes);
  // Host memory that the card can copy to and from by itself.
  Buffer allocate_pinned(size_t bytes);
  // Outside any stream's order; it has arrived when this returns.
  void upload(void* device, const void* host, size_t bytes);

  // Waiting for the whole card would spoil a capture on another thread, so both hold this.
  static std::unique_lock<std::mutex> exclude_captures();

  Counters counters;
  std::atomic<int> busy_streams = 0;  // with launches that nobody has waited for

 private:
  std::pair<size_t, size_t> memory() const;
  Handle own_stream();

  Driver driver_;
  CardInfo info_;
  int device_ = 0;
  Handle context_ = nullptr;
  std::once_flag stream_made_;
  Handle stream_ = nullptr;
};

}  // namespace omni::cuda
