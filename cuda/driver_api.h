// The part of NVIDIA's driver API that is used, declared here so that the runtime builds without
// the toolkit. tests/native/driver_signatures.cpp holds it against cuda.h.
#pragma once

#include <cstddef>

namespace omni::cuda {

using Handle = void*;
using Address = unsigned long long;

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidContext = 201,
  kNotFound = 500,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};
enum DeviceAttribute {
  kMultiprocessors = 16,
  kIntegrated = 18,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76
};
inline constexpr int kMaxDynamicShared = 8;  // a function's attribute
inline constexpr int kNonBlocking = 1;       // a stream's flag
inline constexpr int kCaptureThreadLocal = 1;

// Each returns a Status.
#define OMNI_DRIVER_FUNCTIONS(X)                                                                  \
  X(cuInit, unsigned)                                                                             \
  X(cuDriverGetVersion, int*)                                                                     \
  X(cuGetErrorString, int, const char**)                                                          \
  X(cuDeviceGetCount, int*)                                                                       \
  X(cuDeviceGet, int*, int)                                                                       \
  X(cuDeviceGetName, char*, int, int)                                                             \
  X(cuDeviceGetAttribute, int*, int, int)                                                         \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                       \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                            \
  X(cuCtxPushCurrent_v2, Handle)                                                                  \
  X(cuCtxPopCurrent_v2, Handle*)                                                                  \
  X(cuCtxSynchronize, void)                                                                       \
  X(cuModuleLoadData, Handle*, const void*)                                                       \
  X(cuModuleUnload, Handle)                                                                       \
  X(cuModuleGetFunction, Handle*, Handle, const char*)                                            \
  X(cuFuncSetAttribute, Handle, int, int)                                                         \
  X(cuMemGetInfo_v2, size_t*, size_t*)                                                            \
  X(cuMemAlloc_v2, Address*, size_t)                                                              \
  X(cuMemFree_v2, Address)                                                                        \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                     \
  X(cuMemFreeHost, void*)                                                                         \
  X(cuMemsetD8Async, Address, unsigned char, size_t, Handle)                                      \
  X(cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                                   \
  X(cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                                         \
  X(cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                                       \
  X(cuStreamCreate, Handle*, unsigned)                                                            \
  X(cuStreamDestroy_v2, Handle)                                                                   \
  X(cuStreamSynchronize, Handle)                                                                  \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)                                                                       \
  X(cuStreamBeginCapture_v2, Handle, int)                                                         \
  X(cuStreamEndCapture, Handle, Handle*)                                                          \
  X(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                             \
  X(cuGraphDestroy, Handle)                                                                       \
  X(cuGraphLaunch, Handle, Handle)                                                                \
  X(cuGraphExecDestroy, Handle)

}  // namespace omni::cuda
