// The driver API over an emulated card. Nothing runs until the host waits for it, and then only
// that stream's work, so a missing wait gives wrong results here as it may on a card.
//
// OMNI_CPP_EMULATOR holds settings, such as "reverse=1,memory=8e9"; see docs/cuda.md.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "cuda/driver_api.h"
#include "cuda/emulator/instructions.h"
#include "cuda/module.h"

namespace omni::cuda::emulator {
namespace {

constexpr int kDefaultSharedLimit = 48 << 10;
constexpr unsigned kMaxGridHeight = 65535;

using Command = std::function<void()>;
using Graph = std::shared_ptr<const std::vector<Command>>;

struct Queue {
  std::deque<Command> commands;
  bool is_capturing = false, is_spoiled = false;
  std::vector<Command> captured;
};

struct Emulator {
  std::map<std::string, double> settings;
  DeviceMemory memory;
  std::map<const void*, size_t> pinned;
  std::map<const Function*, int> shared_limits;
  std::list<Queue> queues;
  int contexts = 0;
  std::string kernel_fault;              // like a card's, it lasts as long as the context
  std::set<const Function*> unlaunched;  // of those that the host has looked up
  std::mutex mutex;
};

// It outlives static destructors, which may still release memory.
Emulator& emulator = *new Emulator;
thread_local int context_depth = 0;
thread_local Queue* capturing = nullptr;
thread_local std::string last_refusal;

int refuse(Status status, std::string why) {
  last_refusal = std::move(why);
  return status;
}

int read_settings() {
  emulator.settings = {{"reverse", 0},    {"memory", 16e9},   {"multiprocessors", 4},
                       {"cards", 1},      {"capability", 86}, {"graphs", 1},
                       {"integrated", 0}, {"driver", 13000},  {"faulty", 0}};
  const char* text = std::getenv("OMNI_CPP_EMULATOR");
  std::istringstream list(text ? text : "");
  for (std::string name; std::getline(list, name, '='); list.ignore()) {
    if (!emulator.settings.contains(name) || !(list >> emulator.settings[name])) {
      return refuse(kInvalidValue, "OMNI_CPP_EMULATOR cannot have '" + name + "' like that");
    }
  }
  has_faulty_mma = emulator.settings["faulty"] != 0;
  return emulator.settings["cards"] > 0 ? kSuccess : refuse(kNoDevice, "no GPU is present");
}

// Runs a call that needs a current context.
template <typename Call>
int in_context(const Call& call) {
  const std::lock_guard lock(emulator.mutex);
  if (context_depth == 0) return refuse(kInvalidContext, "no context is current");
  return call();
}

// Likewise one that a capture on this thread forbids.
template <typename Call>
int outside_capture(const Call& call) {
  return in_context([&]() -> int {
    if (!capturing) return call();
    capturing->is_spoiled = true;
    return refuse(kCaptureUnsupported, "allocation or synchronisation during a capture");
  });
}

int drain(Queue& queue) {
  if (queue.is_capturing) {
    queue.is_spoiled = true;
    return refuse(kCaptureUnsupported, "synchronisation with a stream that is being captured");
  }
  if (!queue.commands.empty()) {
    emulator.memory.set_open(true);
    for (; !queue.commands.empty(); queue.commands.pop_front()) {
      if (emulator.kernel_fault.empty()) queue.commands.front()();
    }
    emulator.memory.set_open(false);
  }
  return emulator.kernel_fault.empty() ? kSuccess : refuse(kLaunchFailed, emulator.kernel_fault);
}

int enqueue(Handle stream, Command command) {
  Queue& queue = *static_cast<Queue*>(stream);
  queue.is_capturing ? queue.captured.push_back(std::move(command))
                     : queue.commands.push_back(std::move(command));
  return kSuccess;
}

std::byte* pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

int enqueue_on(Address device, size_t bytes, Handle stream, Command command) {
  if (!emulator.memory.holds(pointer(device), bytes)) {
    return refuse(kInvalidValue, "the bytes are not within one allocation of the card");
  }
  return enqueue(stream, std::move(command));
}

bool is_pinned(const void* host) {
  const auto after = emulator.pinned.upper_bound(host);
  if (after == emulator.pinned.begin()) return false;
  const auto& [start, bytes] = *std::prev(after);
  return host < static_cast<const std::byte*>(start) + bytes;
}

size_t free_bytes() {
  const size_t total = emulator.settings["memory"];
  return total - std::min(total, emulator.memory.used_bytes());
}

const char* launch_problem(const Function& function, const Grid& grid) {
  const auto limit = emulator.shared_limits.find(&function);
  const auto [width, height, depth] = grid.blocks;
  if (!width || !height || !depth || width >> 31 || std::max(height, depth) > kMaxGridHeight) {
    return "its grid is empty or too large";
  }
  if (grid.threads < 1 || grid.threads > std::min(function.max_threads, kMaxThreads)) {
    return "its block is empty or exceeds its bounds";
  }
  if (grid.threads % kLanes) return "its block is not a row of whole warps";
  if (grid.shared_bytes >
      (limit == emulator.shared_limits.end() ? kDefaultSharedLimit : limit->second)) {
    return "it wants more shared memory than it has asked for";
  }
  return nullptr;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

#define OMNI_DECLARE(function, ...) int function(__VA_ARGS__);
OMNI_DRIVER_FUNCTIONS(OMNI_DECLARE)

extern const Module omni_cuda_module;
const Module omni_cuda_module = {OMNI_CUDA_INTERFACE, "the emulator", ""};

// The name of a kernel that the host has looked up and not launched since, or null.
const char* omni_emulator_unlaunched() {
  const std::lock_guard lock(emulator.mutex);
  return emulator.unlaunched.empty() ? nullptr : (*emulator.unlaunched.begin())->name;
}

int cuInit(unsigned) {
  const std::lock_guard lock(emulator.mutex);
  return read_settings();
}

int cuGetErrorString(int, const char** text) {
  *text = last_refusal.c_str();
  return kSuccess;
}

int cuDriverGetVersion(int* version) {
  const std::lock_guard lock(emulator.mutex);
  *version = emulator.settings["driver"];
  return kSuccess;
}

int cuDeviceGetCount(int* count) {
  const std::lock_guard lock(emulator.mutex);
  *count = emulator.settings["cards"];
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

int cuDeviceGetName(char* name, int size, int) {
  std::snprintf(name, size, "emulated GPU");
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::lock_guard lock(emulator.mutex);
  const int capability = emulator.settings["capability"];
  *value = attribute == kCapabilityMajor   ? capability / 10
           : attribute == kIntegrated      ? emulator.settings["integrated"]
           : attribute == kCapabilityMinor ? capability % 10
                                           : emulator.settings["multiprocessors"];
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(Handle* context, int) {
  const std::lock_guard lock(emulator.mutex);
  ++emulator.contexts;
  *context = &emulator;
  return kSuccess;
}

int cuDevicePrimaryCtxRelease_v2(int) {
  const std::lock_guard lock(emulator.mutex);
  if (--emulator.contexts == 0) emulator.kernel_fault.clear();
  return kSuccess;
}

int cuCtxPushCurrent_v2(Handle) {
  ++context_depth;
  return kSuccess;
}

int cuCtxPopCurrent_v2(Handle* context) {
  --context_depth;
  *context = &emulator;
  return kSuccess;
}

int cuCtxSynchronize() {
  return outside_capture([] {
    int status = kSuccess;
    for (Queue& queue : emulator.queues) status = std::max(status, drain(queue));
    return status;
  });
}

int cuModuleLoadData(Handle* module, const void*) {
  *module = &emulator;
  return outside_capture([] { return kSuccess; });
}

int cuModuleUnload(Handle) { return kSuccess; }

int cuModuleGetFunction(Handle* function, Handle, const char* name) {
  return in_context([&]() -> int {
    const Function* found = Function::find(name);
    if (!found) return refuse(kNotFound, std::string("there is no kernel ") + name);
    *function = const_cast<Function*>(found);
    emulator.unlaunched.insert(found);
    return kSuccess;
  });
}

int cuFuncSetAttribute(Handle function, int attribute, int value) {
  return in_context([&]() -> int {
    if (attribute != kMaxDynamicShared || value > kSharedLimit) {
      return refuse(kInvalidValue, "a block cannot have that much shared memory");
    }
    emulator.shared_limits[static_cast<Function*>(function)] = value;
    return kSuccess;
  });
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return in_context([&] {
    *free = free_bytes();
    *total = emulator.settings["memory"];
    return kSuccess;
  });
}

int cuMemAlloc_v2(Address* start, size_t bytes) {
  return outside_capture([&]() -> int {
    if (bytes == 0) return refuse(kInvalidValue, "an allocation cannot be empty");
    *start = bytes > free_bytes() ? 0 : reinterpret_cast<Address>(emulator.memory.allocate(bytes));
    return *start ? kSuccess : refuse(kOutOfMemory, "out of memory");
  });
}

int cuMemFree_v2(Address start) {
  return outside_capture([&] {
    return emulator.memory.release(pointer(start)) ? kSuccess
                                                   : refuse(kInvalidValue, "no such allocation");
  });
}

int cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  return outside_capture([&]() -> int {
    if (!(*start = std::malloc(bytes))) return refuse(kOutOfMemory, "out of memory");
    emulator.pinned[*start] = bytes;
    return kSuccess;
  });
}

int cuMemFreeHost(void* start) {
  return outside_capture([&] {
    emulator.pinned.erase(start);
    std::free(start);
    return kSuccess;
  });
}

int cuMemsetD8Async(Address to, unsigned char value, size_t bytes, Handle stream) {
  return in_context([&] {
    return enqueue_on(to, bytes, stream, [=] { DeviceMemory::fill(pointer(to), value, bytes); });
  });
}

// Pinned memory is read when the copy runs, and other memory before this returns.
int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Handle stream) {
  return in_context([&] {
    const auto* first = static_cast<const std::byte*>(from);
    std::vector<std::byte> taken(first, first + (is_pinned(from) ? 0 : bytes));
    return enqueue_on(to, bytes, stream, [=, taken = std::move(taken)] {
      std::memcpy(pointer(to), taken.empty() ? first : taken.data(), bytes);
    });
  });
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Handle stream) {
  return in_context([&] {
    return enqueue_on(from, bytes, stream, [=] { std::memcpy(to, pointer(from), bytes); });
  });
}

int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Handle stream) {
  return in_context([&] {
    if (!emulator.memory.holds(pointer(from), bytes) || (to < from + bytes && from < to + bytes)) {
      return refuse(kInvalidValue, "the source is not the card's, or overlaps the destination");
    }
    return enqueue_on(to, bytes, stream, [=] { std::memcpy(pointer(to), pointer(from), bytes); });
  });
}

int cuStreamCreate(Handle* stream, unsigned) {
  return in_context([&] {
    *stream = &emulator.queues.emplace_back();
    return kSuccess;
  });
}

int cuStreamDestroy_v2(Handle stream) {
  return in_context([&] {
    drain(*static_cast<Queue*>(stream));
    emulator.queues.remove_if([&](const Queue& queue) { return &queue == stream; });
    return kSuccess;
  });
}

int cuStreamSynchronize(Handle stream) {
  return outside_capture([&] { return drain(*static_cast<Queue*>(stream)); });
}

// The parameters are copied now, which is what freezes them in a graph.
int cuLaunchKernel(Handle handle, unsigned width, unsigned height, unsigned depth, unsigned threads,
                   unsigned block_height, unsigned block_depth, unsigned shared_bytes,
                   Handle stream, void** arguments, void**) {
  return in_context([&]() -> int {
    const Function& function = *static_cast<const Function*>(handle);
    const Grid grid = {{width, height, depth},
                       static_cast<int>(block_height * block_depth == 1 ? threads : 1),
                       static_cast<int>(shared_bytes)};
    if (const char* problem = launch_problem(function, grid)) {
      return refuse(kInvalidValue, std::string(function.name) + ": " + problem);
    }
    emulator.unlaunched.erase(&function);
    const auto* first = static_cast<const std::byte*>(arguments[0]);
    return enqueue(stream, [&function, grid,
                            parameters = std::vector(first, first + function.parameter_bytes)] {
      const bool reverse = emulator.settings["reverse"] != 0;
      emulator.kernel_fault = run_grid(function, grid, parameters.data(), reverse);
    });
  });
}

int cuStreamBeginCapture_v2(Handle stream, int) {
  return outside_capture([&] {
    capturing = static_cast<Queue*>(stream);
    capturing->is_capturing = true;
    return kSuccess;
  });
}

int cuStreamEndCapture(Handle stream, Handle* graph) {
  return in_context([&]() -> int {
    if (capturing != stream) return refuse(kInvalidValue, "this thread is not capturing that");
    Queue& queue = *std::exchange(capturing, nullptr);
    queue.is_capturing = false;
    auto commands = std::make_shared<const std::vector<Command>>(std::exchange(queue.captured, {}));
    *graph = std::exchange(queue.is_spoiled, false) ? nullptr : new Graph(std::move(commands));
    return *graph ? kSuccess : refuse(kCaptureInvalidated, "an earlier call spoiled the capture");
  });
}

int cuGraphInstantiateWithFlags(Handle* runnable, Handle graph, unsigned long long) {
  return in_context([&]() -> int {
    if (emulator.settings["graphs"] == 0) return refuse(kOutOfMemory, "out of memory");
    *runnable = new Graph(*static_cast<Graph*>(graph));
    return kSuccess;
  });
}

int cuGraphDestroy(Handle graph) {
  delete static_cast<Graph*>(graph);
  return kSuccess;
}

int cuGraphExecDestroy(Handle runnable) { return cuGraphDestroy(runnable); }

int cuGraphLaunch(Handle runnable, Handle stream) {
  return in_context([&] {
    return enqueue(stream, [graph = *static_cast<Graph*>(runnable)] {
      for (const Command& command : *graph) {
        if (emulator.kernel_fault.empty()) command();
      }
    });
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace omni::cuda::emulator
