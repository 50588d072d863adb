#include "gguf/blocks.h"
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

Array<float> dequantize_array(const Array<uint8_t>& bytes, uint32_t type_id) {
  const std::optional<DType> dtype = dtype_from_id(type_id);
  OMNI_CHECK(dtype, "dequantize: unknown GGUF type id ", type_id);
  const DTypeTraits& format = traits(*dtype);
  std::vector<float> values(bytes.size() / format.block_bytes * format.block_values);
  dequantize(*dtype, std::as_bytes(to_span(bytes)).data(), values);
  return to_array(values);
}

}  // namespace

void bind_blocks(py::module_ module) {
  module.def("quantize", &quantize_array, py::arg("values"), py::arg("type_id"));
  module.def("dequantize", &dequantize_array);
}

}  // namespace omni::bindings
