#include "session/device.h"

#include "base/error.h"
#include "cpu/backend.h"

namespace omni {

std::unique_ptr<Backend> open_device(std::string_view device, Precision precision, int threads) {
  constexpr int kMaxThreads = 1024;
  OMNI_CHECK(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, "; use 1 to ",
             kMaxThreads);
  if (device == "auto" || device == "cpu") return cpu::make_backend({precision, threads});
  OMNI_REQUIRE(device == "cuda" || device.starts_with("cuda:"), kDevice, "unknown device '", device,
               "'; use auto, cpu, cuda or cuda:N");
  fail(Fault::kDevice, "this build of omni-cpp has no CUDA backend; use the device 'cpu'");
}

}  // namespace omni
