// Every task runs exactly once, whether the workers are busy, spinning or asleep.
#include <algorithm>
#include <chrono>
#include <ctime>

#include "base/thread_pool.h"
#include "check.h"

int main() {
  using namespace omni;
  for (const int size : {1, 2, 7}) {
    ThreadPool pool(size);
    std::atomic<int> wrong = 0;
    const auto caller = [&] {
      for (int job = 0; job < 2000; ++job) {
        std::vector<int> visits(job % 67);
        pool.run_ranges(visits.size(), job % 5, [&](int first, int last) {
          for (int index = first; index < last; ++index) ++visits[index];
        });
        wrong += std::ranges::count(visits, 1) != std::ssize(visits);
        if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    };
    std::thread other(caller);
    caller();
    other.join();
    testing::check(wrong == 0, wrong.load(), " jobs went wrong on ", size, " threads");

    // Each task waits for all the others, so this ends only if every sleeping worker wakes.
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::atomic<int> workers = 0;
    pool.run(size, [&](int, int worker) {
      workers |= 1 << worker;
      while (workers != (1 << size) - 1) std::this_thread::yield();
    });

    // Spinning would take a core for each worker, and sleeping takes next to nothing.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    testing::check(std::clock() - before < CLOCKS_PER_SEC / 20, "an idle pool of ", size, " spins");
  }
  return testing::finish();
}
