#include "base/error.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "gguf/quantize.h"

namespace omni::bindings {
namespace {

Array<uint8_t> quantize_array(const Array<float>& values, uint32_t type_id) {
  const std::optional<DType> dtype = dtype_from_id(type_id);
  OMNI_CHECK(dtype, "quantize: unknown GGUF type id ", type_id);
  Array<uint8_t> blocks(byte_size(*dtype, values.size()));
  const std::span<const float> input = to_span(values);
  std::byte* output = reinterpret_cast<std::byte*>(blocks.mutable_data());
  {
    WithoutGil released;
    quantize(*dtype, input, output);
  }
  return blocks;
}

}  // namespace

void bind_blocks(py::module_ module) {
  module.def("quantize", &quantize_array, py::arg("values"), py::arg("type_id"));
}

}  // namespace omni::bindings
