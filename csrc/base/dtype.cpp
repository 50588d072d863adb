#include "base/dtype.h"

#include "base/error.h"

namespace omni {

std::optional<DType> dtype_from_id(uint32_t id) {
  for (const DTypeTraits& type : kDTypes) {
    if (static_cast<uint32_t>(type.dtype) == id) return type.dtype;
  }
  return std::nullopt;
}

const DTypeTraits& traits(DType dtype) {
  for (const DTypeTraits& type : kDTypes) {
    if (type.dtype == dtype) return type;
  }
  fail(Fault::kUsage, "unknown element type ", static_cast<uint32_t>(dtype));
}

}  // namespace omni
