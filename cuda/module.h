// What a loadable module gives the runtime: its kernels, as data for the driver.
#pragma once

namespace omni::cuda {

struct Module {
  // A digest of the headers that the host and the kernels share.
  const char* interface;
  const char* architectures;  // such as "sm_86 and PTX"
  const void* image;          // for cuModuleLoadData
};

inline constexpr const char* kModuleSymbol = "omni_cuda_module";

}  // namespace omni::cuda
