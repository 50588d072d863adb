// Preloaded into a process, this counts what C++ code takes from the heap and from the system.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace {
std::atomic<long> heap_blocks, step_blocks, mappings;
const char* (*stage)() = nullptr;
}  // namespace

void* operator new(size_t bytes) {
  ++heap_blocks;
  if (stage && *stage()) ++step_blocks;
  return std::malloc(bytes);
}

extern "C" {

void* mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  ++mappings;
  return reinterpret_cast<void*>(syscall(SYS_mmap, at, bytes, access, flags, file, offset));
}

long counted_heap_blocks() { return heap_blocks; }
long counted_step_blocks() { return step_blocks; }
void watch_steps(const char* (*function)()) { stage = function; }
long counted_mappings() { return mappings; }
}
