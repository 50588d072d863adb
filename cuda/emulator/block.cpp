#include "cuda/emulator/block.h"

#include <sanitizer/asan_interface.h>

#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/memory.h"

#ifdef __x86_64__
asm(".pushsection .text\n"
    ".globl omni_switch_stacks\n"
    ".hidden omni_switch_stacks\n"
    "omni_switch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "ret\n"
    ".popsection");
#endif

namespace omni::cuda::emulator {
namespace {

// Not a power of two, so that the stacks' tops fall into different sets of the cache.
constexpr size_t kStackBytes = (64 << 10) + 448;
constexpr size_t kCopyBytes = 16;
// Fills what a kernel may not rely on. It is NaN as a float and as a half.
constexpr int kGarbage = 0xff;

// Why a thread has stopped.
struct Stop {
  enum Kind { kReturned, kBlock, kWarp };
  Kind kind = kBlock;
  int line = 0;
  Collective collective = nullptr;

  bool operator==(const Stop&) const = default;
};

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Thread {
  Fiber fiber;
  Thread* next = nullptr;  // in its warp; after the last comes the scheduler
  unsigned index = 0;
  Stop stop;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int groups = 0;  // committed
};

class Scheduler {
 public:
  std::string run(const Function& function, const Grid& grid, const void* parameters, bool reverse);

  Thread& running() { return *running_; }

  void pause(const Stop& stop) {
    Thread& self = *running_;
    self.stop = stop;
    if (self.next)
      enter(*self.next, self.fiber);
    else
      self.fiber.switch_to(own_);
  }

  [[noreturn]] void abandon(const char* what) {
    problem_ = what;
    running_->fiber.switch_to(own_);
    __builtin_unreachable();
  }

 private:
  static void serve();

  void enter(Thread& thread, Fiber& from) {
    running_ = &thread;
    place.thread.x = thread.index;
    from.switch_to(thread.fiber);
  }
  int ordered(int index, int count) const { return reverse_ ? count - 1 - index : index; }
  void run_warp(Thread* lanes);
  void run_block(int threads);

  Fiber own_;
  Thread threads_[kMaxThreads];
  Thread* running_ = nullptr;
  int started_ = 0;
  std::unique_ptr<std::byte[]> stacks_{new std::byte[kMaxThreads * kStackBytes]};
  std::span<std::byte> shared_ = allocate_fenced(kSharedLimit);

  const Function* function_ = nullptr;
  const void* parameters_ = nullptr;
  bool reverse_ = false;
  const char* problem_ = nullptr;
};

Scheduler scheduler;

// A fiber serves as the same thread of every block.
void Scheduler::serve() {
  while (true) {
    scheduler.function_->run(scheduler.parameters_);
    scheduler.pause({Stop::kReturned});
  }
}

// Until each lane has returned or waits for the block.
void Scheduler::run_warp(Thread* lanes) {
  Thread* first = nullptr;
  for (int turn = kLanes - 1; turn >= 0; --turn) {
    Thread& lane = lanes[ordered(turn, kLanes)];
    if (lane.stop.kind != Stop::kReturned) lane.next = std::exchange(first, &lane);
  }
  while (first) {
    enter(*first, own_);
    if (problem_) return;
    void* operands[kLanes];
    bool meets = false, agrees = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      meets |= lanes[lane].stop.kind == Stop::kWarp;
      agrees &= lanes[lane].stop == lanes[0].stop;
      operands[lane] = lanes[lane].operands;
    }
    if (!meets) return;
    if (!agrees) return void(problem_ = "not all 32 lanes reach a warp's instruction");
    lanes[0].stop.collective(operands);
  }
}

void Scheduler::run_block(int count) {
  const std::span<Thread> threads(threads_, count);
  std::memset(place.shared.data(), kGarbage, place.shared.size());
  for (Thread& thread : threads) {
    thread.stop = {};
    thread.copies.clear();
  }
  for (const Stop* barrier = &threads[0].stop; barrier && !problem_;) {
    for (int warp = 0; warp < count / kLanes && !problem_; ++warp) {
      run_warp(&threads[kLanes * ordered(warp, count / kLanes)]);
    }
    barrier = nullptr;
    for (const Thread& thread : threads) {
      if (problem_ || thread.stop.kind == Stop::kReturned) continue;
      if (barrier && thread.stop != *barrier) problem_ = "threads wait at different barriers";
      barrier = &thread.stop;
    }
  }
}

std::string Scheduler::run(const Function& function, const Grid& grid, const void* parameters,
                           bool reverse) {
  function_ = &function;
  parameters_ = parameters;
  reverse_ = reverse;
  for (; started_ < grid.threads; ++started_) {
    const std::span stack(&stacks_[started_ * kStackBytes], kStackBytes);
    ASAN_UNPOISON_MEMORY_REGION(stack.data(), stack.size());
    threads_[started_].index = started_;
    threads_[started_].fiber.start(stack, serve);
  }
  place.grid_size = grid.blocks;
  place.block_size = {static_cast<unsigned>(grid.threads), 1, 1};
  place.shared = against_fence(shared_, grid.shared_bytes, 128);

  const auto [width, height, depth] = grid.blocks;
  const int count = width * height * depth;
  for (int turn = 0; turn < count && !problem_; ++turn) {
    const unsigned block = ordered(turn, count);
    place.block = {block % width, block / width % height, block / width / height};
    run_block(grid.threads);
  }
  if (!problem_) return {};
  started_ = 0;  // the fibers were left in mid-kernel
  return join_text(function.name, ", block ", place.block.x, ", thread ", place.thread.x, ": ",
                   std::exchange(problem_, nullptr));
}

std::map<std::string_view, const Function*>& functions() {
  static std::map<std::string_view, const Function*> all;
  return all;
}

}  // namespace

Function::Function(const char* name, size_t parameter_bytes, int max_threads,
                   void (*run)(const void*))
    : name(name), parameter_bytes(parameter_bytes), max_threads(max_threads), run(run) {
  functions()[name] = this;
}

const Function* Function::find(std::string_view name) {
  const auto found = functions().find(name);
  return found == functions().end() ? nullptr : found->second;
}

std::string run_grid(const Function& function, const Grid& grid, const void* parameters,
                     bool reverse) {
  return scheduler.run(function, grid, parameters, reverse);
}

void meet_warp(Collective collective, void* operands, int line) {
  scheduler.running().operands = operands;
  scheduler.pause({Stop::kWarp, line, collective});
}

void meet_block(int line) { scheduler.pause({Stop::kBlock, line}); }

void fault(const char* what) { scheduler.abandon(what); }

// The destination is spoiled at once, since the copy may also arrive that early.
void start_copy(void* to, const void* from) {
  Thread& thread = scheduler.running();
  std::memset(to, kGarbage, kCopyBytes);
  thread.copies.push_back({to, from, thread.groups});
}

void commit_copies() { ++scheduler.running().groups; }

void wait_copies(int pending_groups) {
  Thread& thread = scheduler.running();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.groups - pending_groups; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, kCopyBytes)
               : std::memset(copy->to, 0, kCopyBytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace omni::cuda::emulator
