// What `bench` and `doctor` measure.
#include "base/host.h"
#include "bindings/runtime.h"
#include "cpu/ceilings.h"
#include "cpu/kernels.h"
#include "cpu/profiler.h"
#include "session/sequence.h"

namespace omni::bindings {
namespace {

using namespace py::literals;

// Passes of the decoder alone, with no template or sampling around them.
class DecoderPasses {
 public:
  DecoderPasses(Runtime& runtime, int capacity) : runtime_(runtime), sequence_(runtime) {
    sequence_.reserve(capacity);
  }

  void feed(int count) {
    for (Token token = 0; token < count; ++token) sequence_.push(token);
    runtime_.executor().run(sequence_.flush({.logits = true}));
  }
  void clear() { sequence_.truncate(0); }

 private:
  Runtime& runtime_;
  Sequence sequence_;
};

}  // namespace

void bind_measuring(py::module_& module) {
  py::class_<DecoderPasses>(module, "DecoderPasses")
      .def(py::init<Runtime&, int>(), py::keep_alive<1, 2>())
      .def("feed", &DecoderPasses::feed, Released())
      .def("clear", &DecoderPasses::clear);
  module.def("available_isas", &cpu::available_isas);
  module.def(
      "measure_ceilings",
      [](int threads) {
        const cpu::Ceilings best = cpu::measure_ceilings(threads);
        return std::array{best.read_bytes, best.float_operations, best.sixteen_bit_operations,
                          best.eight_bit_operations};
      },
      Released());
  module.def("start_profiler", &cpu::profiler::start);
  module.def("stop_profiler", [] {
    py::list records;
    for (const auto& [stage, op, shape, start, seconds, operations, bytes, bits] :
         cpu::profiler::stop()) {
      records.append(py::make_tuple(stage, op, shape, start, seconds, operations, bytes, bits));
    }
    return records;
  });
  module.def("usable_cores", &usable_cores, "root"_a = "");
  module.def("available_memory", &available_memory, "root"_a = "");
}

}  // namespace omni::bindings
