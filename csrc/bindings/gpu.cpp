// What omni_cpp.gpu asks about a GPU.
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "cuda/host/backend.h"
#include "loader/memory_plan.h"

namespace omni::bindings {

void bind_gpu(py::module_ module) {
  module.def("has_driver", &cuda::has_driver);
  module.def("built_for", [](bool emulated) {
    return cuda::load_module(emulated ? cuda::Platform::kEmulator : cuda::Platform::kNvidia)
        .architectures;
  });
  module.def("describe", [](const Device& device) {
    OMNI_REQUIRE(device.gpu(), kDevice, device.description(), " is not a GPU; use cuda or cuda:N");
    const cuda::Card& card = device.gpu()->card();
    return std::tuple(device.description(), card.free_bytes(), card.total_bytes());
  });
  module.def("plan_memory", [](std::string_view device, bool exact, bool exact_speech,
                               const std::string& folder, const std::string& decoder,
                               bool eight_bit_cache, int context, std::optional<size_t> room) {
    const WithoutGil others_run;
    const Precisions precisions(exact ? Precision::kExact : Precision::kFast,
                                exact_speech ? Precision::kExact : Precision::kFast);
    const MemoryPlan plan =
        plan_memory(*Device::stand_in(device, precisions),
                    {.folder = folder, .decoder = decoder, .eight_bit_cache = eight_bit_cache},
                    room.value_or(SIZE_MAX), context);
    return std::tuple(plan.weights, plan.working, plan.voice, plan.session,
                      plan.compaction != Compaction::kNone);
  });
}

}  // namespace omni::bindings
