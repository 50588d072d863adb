#include <cmath>
#include <utility>

#include "executor/executor.h"

namespace omni {
namespace {

// How soon a waiting thread sees a stop request, or takes a cancelled item out of its queue.
constexpr std::chrono::milliseconds kPollInterval(20);
// Of a deadline, either way from now, so that the clock's arithmetic cannot overflow.
constexpr int kMostSeconds = 1'000'000'000;

}  // namespace

Client::~Client() {
  const Executor::Lock lock(executor_->mutex_);
  executor_->forget(*this);
}

void Client::set_deadline(std::optional<double> seconds) {
  OMNI_CHECK(std::abs(seconds.value_or(0)) <= kMostSeconds, "the deadline is in ", *seconds,
             " seconds; give at most ", kMostSeconds, ", or none");
  const Executor::Lock lock(executor_->mutex_);
  executor_->forget(*this);
  deadline_.reset();
  if (!seconds) return;
  const std::chrono::duration<double> left(*seconds);
  deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(left);
}

void Client::cancel() {
  is_cancelled_ = true;
  const Executor::Lock lock(executor_->mutex_);
  executor_->forget(*this);
}

Job::Job(Executor& executor, Task task, Options options)
    : executor_(executor), options_(std::move(options)), task_(std::move(task)) {
  task_.start(waiting_);
}

Job::~Job() {
  cancel();
  pause();
}

bool Job::is_unwanted() const {
  return waiting_.work->interruptible &&
         (is_cancelled_ || (options_.interrupt && *options_.interrupt) ||
          (options_.client && options_.client->is_cancelled_));
}

bool Job::enqueue() {
  try {
    if (is_unwanted()) throw Interrupted();
    if (!waiting_.work->needs_stream) return false;
    executor_.enqueue(*this);
    return true;
  } catch (...) {
    waiting_.failure = std::current_exception();
    return false;
  }
}

void Job::advance(Step step) {
  for (;; step = {}) {
    Next next = kGoOn;
    {
      const std::lock_guard lock(step_mutex_);
      waiting_.resume();
      const Clock::time_point now = Clock::now();
      step.seconds = std::chrono::duration<double>(now - std::exchange(step_start_, now)).count();
      try {
        if (options_.after_step) next = options_.after_step(step);
      } catch (...) {  // which must not escape a worker's thread
        late_failure_ = std::current_exception();
        cancel();
      }
    }
    // Once this lock is released, the job's owner may destroy it.
    const Executor::Lock lock(executor_.mutex_);
    if (task_.done() || next == kPause || must_pause_) state_ = task_.done() ? kDone : kPaused;
    has_report_ |= next == kReport;
    if (has_report_ || state_ != kActive) changed_.notify_one();
    if (state_ != kActive || enqueue()) return;
  }
}

void Job::resume() {
  {
    const Executor::Lock lock(executor_.mutex_);
    if (state_ != kPaused) return;
    state_ = kActive;
    must_pause_ = false;
    step_start_ = Clock::now();
    if (enqueue()) return;
  }
  advance({});
}

void Job::pause() {
  Executor::Lock lock(executor_.mutex_);
  must_pause_ = true;
  // In a forked child, no worker is left to finish what one had begun.
  if (state_ == kActive && (executor_.dequeue(*this) || fork_count_ != executor_.fork_count_))
    state_ = kPaused;
  changed_.wait(lock, [&] { return state_ != kActive; });
}

bool Job::poll(Clock::duration patience) {
  Executor::Lock lock(executor_.mutex_);
  // A cancelled item does not wait for a worker that is busy with someone else's.
  if (executor_.is_waiting(*this) && is_unwanted()) {
    executor_.dequeue(*this);
    waiting_.failure = std::make_exception_ptr(Interrupted());
    lock.unlock();
    advance({});
    lock.lock();
  }
  return changed_.wait_for(lock, patience,
                           [&] { return std::exchange(has_report_, false) || state_ != kActive; });
}

void Job::wait(const StopRequest& stop) {
  do {
    if (stop && stop()) cancel();
  } while (!poll(kPollInterval));
}

}  // namespace omni
