// Compiles only if cuda/driver_api.h agrees with the toolkit's cuda.h.
#include <cuda.h>

#include <type_traits>

#include "cuda/driver_api.h"

namespace omni::cuda {

// Whether two arguments are passed alike, and so is what they point to. A handle is opaque.
template <typename Ours, typename Theirs>
constexpr bool agree() {
  if constexpr (std::is_void_v<Ours>) {
    return std::is_void_v<Theirs> || std::is_class_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return agree<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return std::is_same_v<Ours, Theirs> ||
           (std::is_enum_v<Theirs> && sizeof(Ours) == sizeof(Theirs));
  }
}

template <typename... Ours, typename... Theirs>
constexpr bool agree(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (agree<Ours, Theirs>() && ...);
}

#define OMNI_COMPARE(function, ...) \
  static_assert(agree(static_cast<int (*)(__VA_ARGS__)>(nullptr), &::function), #function);
OMNI_DRIVER_FUNCTIONS(OMNI_COMPARE)

constexpr bool same(int ours, int theirs) { return ours == theirs; }
static_assert(same(kSuccess, CUDA_SUCCESS));
static_assert(same(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY));
static_assert(same(kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
static_assert(same(kIntegrated, CU_DEVICE_ATTRIBUTE_INTEGRATED));
static_assert(same(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
static_assert(same(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
static_assert(same(kMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
static_assert(same(kNonBlocking, CU_STREAM_NON_BLOCKING));
static_assert(same(kCaptureThreadLocal, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));

}  // namespace omni::cuda
