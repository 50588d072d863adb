// The two shared libraries behind a GPU, both opened at run time: the driver, and our kernels.
#pragma once

#include <optional>
#include <string>

#include "cuda/driver_api.h"
#include "cuda/module.h"

namespace omni::cuda {

// The emulator's module is its own driver.
enum class Platform { kNvidia, kEmulator };

template <typename Signature>
struct DriverFunction {
  Signature* pointer = nullptr;
  const char* name;
};

struct Driver {
#define OMNI_DECLARE(function, ...) DriverFunction<int(__VA_ARGS__)> function = {.name = #function};
  OMNI_DRIVER_FUNCTIONS(OMNI_DECLARE)
#undef OMNI_DECLARE

  // Throws Fault::kDevice, with the driver's words for the status.
  void check(int status, const char* function) const;
  std::string explain(int status) const;
};

// Whether there is any sign of a GPU on this machine.
bool has_driver();
// These throw Fault::kDevice with the cause. What they load is never unloaded.
void* open_module(Platform platform);
Driver load_driver(Platform platform);
const Module& load_module(Platform platform);

}  // namespace omni::cuda
