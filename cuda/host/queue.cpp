#include "cuda/host/queue.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace omni::cuda {
namespace {

// Fewer are launched as quickly one by one.
constexpr size_t kShortestGraph = 4;
// Earlier ones take much more of the card's memory for each captured launch than a plan allows.
constexpr int kOldestGraphDriver = 12040;
// Graphs take the driver's memory too. An 8 GB card keeps the steps of about ten calls.
constexpr size_t kCardBytesPerLaunch = 256 << 10;

template <typename T>
struct ClearOnExit {
  T& values;
  ~ClearOnExit() { values.clear(); }
};

}  // namespace

Queue::Queue(std::shared_ptr<Card> card)
    : card_(std::move(card)),
      stream_(card_->open_stream()),
      most_launches_(card_->total_bytes() / kCardBytesPerLaunch) {}

void Queue::send(Launch& launch) const {
  const Shape& shape = launch.shape;
  void* arguments[] = {launch.parameters};
  card_->call(&Driver::cuLaunchKernel, launch.function, shape.x, shape.y, shape.z, shape.threads, 1,
              1, shape.shared_bytes, stream_.get(), arguments, nullptr);
}

void Queue::flush_singly() {
  const ClearOnExit<std::vector<Launch>> clear{pending_};
  for (Launch& launch : pending_) send(launch);
  card_->counters.single_launches += pending_.size();
}

void Queue::wait() {
  card_->call(&Driver::cuStreamSynchronize, flush());
  ++card_->counters.waits;
  if (std::exchange(is_busy_, false) && --card_->busy_streams > 0)
    ++card_->counters.overlapped_waits;
}

Handle Queue::flush() {
  if (!pending_.empty() && !std::exchange(is_busy_, true)) ++card_->busy_streams;
  if (pending_.size() < kShortestGraph || card_->info().driver_version < kOldestGraphDriver) {
    flush_singly();
    return stream_.get();
  }
  const auto known = std::ranges::find_if(steps_, [&](const Step& step) {
    return step.launches.size() == pending_.size() &&
           !std::memcmp(step.launches.data(), pending_.data(), pending_.size() * sizeof(Launch));
  });
  if (known == steps_.end()) {  // many shapes come only once, and would not repay a capture
    remember();
    flush_singly();
    return stream_.get();
  }
  steps_.splice(steps_.begin(), steps_, known);
  if (!std::exchange(known->was_tried, true)) {
    try {
      known->graph = capture(known->launches);
    } catch (const Error&) {
      // Memory may be short, or another library may have spoiled the capture. Nothing has run, and
      // any fault of the launches themselves shows again.
    }
  }
  if (!known->graph) {
    flush_singly();
    return stream_.get();
  }
  pending_.clear();
  card_->call(&Driver::cuGraphLaunch, known->graph.get(), stream_.get());
  card_->counters.replayed_launches += known->launches.size();
  return stream_.get();
}

void Queue::remember() {
  ++card_->counters.new_steps;
  steps_.push_front({pending_});
  kept_launches_ += pending_.size();
  // The driver keeps a graph that is still running until it has finished.
  for (; kept_launches_ > most_launches_ && steps_.size() > 1; steps_.pop_back()) {
    kept_launches_ -= steps_.back().launches.size();
  }
}

Card::Owned Queue::capture(std::vector<Launch>& launches) {
  Handle graph = nullptr, runnable = nullptr;
  {
    const auto lock = Card::exclude_captures();
    card_->call(&Driver::cuStreamBeginCapture_v2, stream_.get(), kCaptureThreadLocal);
    try {
      for (Launch& launch : launches) send(launch);
    } catch (...) {
      card_->attempt(&Driver::cuStreamEndCapture, stream_.get(), &graph);
      if (graph) card_->attempt(&Driver::cuGraphDestroy, graph);
      throw;
    }
    card_->call(&Driver::cuStreamEndCapture, stream_.get(), &graph);
  }
  const Card::Owned captured = card_->own(graph, &Driver::cuGraphDestroy);
  card_->call(&Driver::cuGraphInstantiateWithFlags, &runnable, graph, 0);
  ++card_->counters.captures;
  return card_->own(runnable, &Driver::cuGraphExecDestroy);
}

}  // namespace omni::cuda
