// Threads that take tasks as they become free, so that unequal cores all help.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace omni {

class ThreadPool {
 public:
  using Task = FunctionRef<void(int task, int worker)>;

  // `size` counts the calling thread, which is worker 0.
  explicit ThreadPool(int size);
  ~ThreadPool();

  int size() const { return static_cast<int>(threads_.size()) + 1; }

  // Runs tasks 0 to count - 1, which must not throw, and returns when all are done.
  void run(int count, Task task);

  // Cuts [0, count) into a few ranges for each thread, none much shorter than `grain`.
  void run_ranges(int count, int grain, FunctionRef<void(int first, int last)> range);

 private:
  void work(int worker);
  void drain(int worker);
  void stop();

  std::mutex caller_;
  const Task* task_ = nullptr;
  int count_ = 0;
  // A job ends when its tasks do: it never waits for a thread that is asleep or descheduled.
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex sleep_;
  std::condition_variable wake_;
  std::vector<std::thread> threads_;
};

}  // namespace omni
