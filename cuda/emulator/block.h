// Runs a kernel's threads as fibers of the calling thread, one warp at a time. A warp goes as far
// as it can before the next one starts, which is the order that best shows a missing barrier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace omni::cuda::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kSharedLimit = 99 << 10;

struct Index {
  unsigned x = 0, y = 0, z = 0;
};

// A static one of these enters a kernel into the module.
struct Function {
  Function(const char* name, size_t parameter_bytes, int max_threads, void (*run)(const void*));
  static const Function* find(std::string_view name);

  const char* name;
  size_t parameter_bytes;
  int max_threads;
  void (*run)(const void* parameters);
};

struct Grid {
  Index blocks;
  int threads, shared_bytes;
};

// Returns what the kernel did wrong, or nothing. One thread at a time may call it.
std::string run_grid(const Function& function, const Grid& grid, const void* parameters,
                     bool reverse);

// What follows is for the running fiber.
struct Place {
  Index thread, block, block_size, grid_size;
  std::span<std::byte> shared;
};
inline Place place;

// Computes a warp's results once every lane has given its operands.
using Collective = void (*)(void* const (&operands)[kLanes]);

// All lanes of the warp must come here, from the same `line` of source.
void meet_warp(Collective collective, void* operands, int line);
// Likewise all threads of the block that have not returned.
void meet_block(int line);
// Ends the kernel.
[[noreturn]] void fault(const char* what);

// The thread's copies of 16 bytes, which arrive as late as they may. A null `from` gives zeros.
void start_copy(void* to, const void* from);
void commit_copies();
void wait_copies(int pending_groups);

}  // namespace omni::cuda::emulator
