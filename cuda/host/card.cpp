#include "cuda/host/card.h"

#include <algorithm>

#include "base/error.h"
#include "base/host.h"

namespace omni::cuda {
namespace {

template <typename Function, typename... Arguments>
void ask(const Driver& driver, Function Driver::* function, Arguments... arguments) {
  driver.check((driver.*function).pointer(arguments...), (driver.*function).name);
}

}  // namespace

size_t footprint(size_t bytes) {
  const size_t page = bytes > (1 << 20) ? 2 << 20 : 512;
  return (bytes + page - 1) / page * page;
}

int count_cards(const Driver& driver) {
  int count = 0;
  ask(driver, &Driver::cuDeviceGetCount, &count);
  return count;
}

Card::Card(const Driver& driver, int index) : driver_(driver), info_{index} {
  const int count = count_cards(driver);
  OMNI_REQUIRE(index < count, kDevice, "there is no cuda:", index, ", since the driver shows ",
               count, count == 1 ? " GPU" : " GPUs", "; they are counted from 0");
  char name[256] = {};
  ask(driver, &Driver::cuDeviceGet, &device_, index);
  ask(driver, &Driver::cuDeviceGetName, name, static_cast<int>(sizeof name - 1), device_);
  ask(driver, &Driver::cuDeviceGetAttribute, &info_.major, kCapabilityMajor, device_);
  ask(driver, &Driver::cuDeviceGetAttribute, &info_.minor, kCapabilityMinor, device_);
  ask(driver, &Driver::cuDeviceGetAttribute, &info_.multiprocessors, kMultiprocessors, device_);
  ask(driver, &Driver::cuDeviceGetAttribute, &info_.is_integrated, kIntegrated, device_);
  ask(driver, &Driver::cuDriverGetVersion, &info_.driver_version);
  info_.name = name;
  ask(driver, &Driver::cuDevicePrimaryCtxRetain, &context_, device_);
}

Card::~Card() {
  if (is_stand_in()) return;
  if (stream_) attempt(&Driver::cuStreamDestroy_v2, stream_);
  driver_.cuDevicePrimaryCtxRelease_v2.pointer(device_);
}

std::pair<size_t, size_t> Card::memory() const {
  size_t free = SIZE_MAX, total = SIZE_MAX;
  call(&Driver::cuMemGetInfo_v2, &free, &total);
  // There the driver counts the page cache as used.
  if (info_.is_integrated) free = std::min(available_memory(), total);
  return {free, total};
}

std::unique_lock<std::mutex> Card::exclude_captures() {
  static std::mutex mutex;  // for the process, since models on one card share its context
  return std::unique_lock(mutex);
}

Card::Owned Card::own(Handle handle, DriverFunction<int(Handle)> Driver::* destroy) {
  return Owned(handle,
               [card = shared_from_this(), destroy](Handle own) { card->attempt(destroy, own); });
}

Card::Owned Card::open_stream() {
  Handle stream = nullptr;
  call(&Driver::cuStreamCreate, &stream, kNonBlocking);
  return own(stream, &Driver::cuStreamDestroy_v2);
}

Handle Card::own_stream() {
  std::call_once(stream_made_, [&] { call(&Driver::cuStreamCreate, &stream_, kNonBlocking); });
  return stream_;
}

Buffer Card::allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  Address start = Arena::kAlignment;  // a stand-in's, which is never followed
  const int status = attempt(&Driver::cuMemAlloc_v2, &start, bytes);
  OMNI_REQUIRE(status != kOutOfMemory, kDevice, "out of memory on ", info_.name, ": ",
               format_bytes(bytes), " more is needed, and ", format_bytes(free_bytes()),
               " is free; close other programs or sessions, or use a smaller context");
  driver_.check(status, driver_.cuMemAlloc_v2.name);
  ++counters.allocations;
  const size_t held = counters.held_bytes += footprint(bytes);
  counters.peak_bytes = std::max<size_t>(counters.peak_bytes, held);

  Buffer buffer(reinterpret_cast<std::byte*>(start), [card = shared_from_this(), bytes](void* own) {
    const auto lock = exclude_captures();
    card->attempt(&Driver::cuCtxSynchronize);
    card->attempt(&Driver::cuMemFree_v2, address(own));
    card->counters.held_bytes -= footprint(bytes);
  });
  call(&Driver::cuMemsetD8Async, start, uint8_t{0}, bytes, own_stream());
  call(&Driver::cuStreamSynchronize, own_stream());
  return buffer;
}

Buffer Card::allocate_pinned(size_t bytes) {
  void* start = nullptr;
  call(&Driver::cuMemHostAlloc, &start, bytes, 0u);
  ++counters.allocations;
  return Buffer(static_cast<std::byte*>(start), [card = shared_from_this()](void* own) {
    const auto lock = exclude_captures();
    card->attempt(&Driver::cuCtxSynchronize);
    card->attempt(&Driver::cuMemFreeHost, own);
  });
}

void Card::upload(void* device, const void* host, size_t bytes) {
  call(&Driver::cuMemcpyHtoDAsync_v2, address(device), host, bytes, own_stream());
  call(&Driver::cuStreamSynchronize, own_stream());
}

}  // namespace omni::cuda
