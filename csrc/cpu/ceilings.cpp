#include "cpu/ceilings.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/host.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"

namespace omni::cpu {
namespace {

constexpr int kTasks = 128;
constexpr size_t kTaskBytes = 4 << 20;  // together, far more than any cache

// The best of a few runs. `task` returns how much it did.
double best_rate(ThreadPool& pool, FunctionRef<double(int)> task) {
  double best = 0;
  for (int repeat = 0; repeat < 5; ++repeat) {
    std::atomic<int64_t> done = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.run(kTasks, [&](int index, int) { done += static_cast<int64_t>(task(index)); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, done / taken.count());
  }
  return best;
}

}  // namespace

Ceilings measure_ceilings(int threads) {
  const Kernels* kernels = kernels_for(default_isa());
  ThreadPool pool(threads);
  const Buffer memory = allocate_pages(kTasks * kTaskBytes);
  const auto piece = [&](int index) { return memory.get() + index * kTaskBytes; };
  pool.run(kTasks, [&](int index, int) { std::memset(piece(index), 1, kTaskBytes); });
  const double read = best_rate(pool, [&](int index) {
    const bool whole = kernels ? kernels->read_memory(piece(index), kTaskBytes)
                               : !std::memchr(piece(index), 0, kTaskBytes);
    return whole ? 1.0 * kTaskBytes : 0.0;
  });
  if (!kernels) return {read};
  const auto multiply = [&](Tolerance width) {
    return best_rate(pool,
                     [&](int) { return kernels->multiply_registers(width, 10'000 * threads); });
  };
  return {read, multiply(Tolerance::kFloat), multiply(Tolerance::kSixteenBits),
          multiply(Tolerance::kEightBits)};
}

}  // namespace omni::cpu
