#include "bindings/bindings.h"

namespace omni::bindings {

void bind_blocks(py::module_) {}

}  // namespace omni::bindings
