#include "bindings/bindings.h"

namespace omni::bindings {

void bind_text(py::module_) {}

}  // namespace omni::bindings
