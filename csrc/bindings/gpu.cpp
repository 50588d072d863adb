// What omni_cpp.gpu and the tests ask about a card.
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "cuda/host/backend.h"
#include "session/memory_plan.h"

namespace omni::bindings {
namespace {

const cuda::Card& card_of(const Device& device) {
  OMNI_REQUIRE(device.gpu(), kDevice, device.description(), " is not a GPU; use cuda or cuda:N");
  return device.gpu()->card();
}

std::map<std::string, int64_t> counters(const Model& model) {
  const cuda::Counters& counts = card_of(model.device()).counters;
  return {{"held_bytes", counts.held_bytes.load()},
          {"allocations", counts.allocations},
          {"captures", counts.captures},
          {"new_steps", counts.new_steps},
          {"waits", counts.waits},
          {"overlapped_waits", counts.overlapped_waits},
          {"single_launches", counts.single_launches},
          {"replayed_launches", counts.replayed_launches}};
}

}  // namespace

void bind_gpu(py::module_ module) {
  module.def("has_driver", &cuda::has_driver);
  module.def("built_for", [](bool emulated) {
    return cuda::load_module(emulated ? cuda::Platform::kEmulator : cuda::Platform::kNvidia)
        .architectures;
  });
  module.def("describe", [](const Device& device) {
    const cuda::Card& card = card_of(device);
    return std::tuple(device.description(), card.free_bytes(), card.total_bytes());
  });
  module.def("counters", &counters);
  // As on a card that is short, with the towers and the flow in 8 bits.
  module.def("load_compact", [](std::shared_ptr<Device> device, const std::string& folder,
                                const std::string& decoder, bool vision, bool audio, bool speech) {
    return std::make_shared<Model>(device, ModelOptions{folder, decoder, vision, audio, speech,
                                                        false, Compaction::kTowersAndFlow});
  });
  module.def("plan_memory", [](std::string_view device, bool exact, const std::string& folder,
                               const std::string& decoder, bool eight_bit_cache, int context,
                               std::optional<size_t> room) {
    const WithoutGil others_run;
    const MemoryPlan plan =
        plan_memory(*Device::stand_in(device, exact ? Precision::kExact : Precision::kFast),
                    {.folder = folder, .decoder = decoder, .eight_bit_cache = eight_bit_cache},
                    room.value_or(SIZE_MAX), context);
    return std::tuple(plan.weights, plan.working, plan.voice, plan.session,
                      plan.compaction != Compaction::kNone);
  });
}

}  // namespace omni::bindings
