// Encoders for the GGUF block formats.
#pragma once

#include <span>

#include "base/dtype.h"

namespace omni {

// Writes byte_size(dtype, values.size()) bytes. `values` must be whole blocks.
void quantize(DType dtype, std::span<const float> values, std::byte* blocks);

}  // namespace omni
