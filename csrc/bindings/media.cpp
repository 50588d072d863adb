#include "bindings/bindings.h"

namespace omni::bindings {

void bind_media(py::module_) {}

}  // namespace omni::bindings
