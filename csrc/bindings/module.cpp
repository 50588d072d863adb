#include <cstring>
#include <new>

#include "base/error.h"
#include "bindings/bindings.h"

namespace omni::bindings {
namespace {

const char* class_name(Fault fault) {
  switch (fault) {
    case Fault::kModel:
      return "ModelError";
    case Fault::kMedia:
      return "MediaError";
    case Fault::kDevice:
      return "DeviceError";
    case Fault::kContextFull:
      return "ContextFull";
    default:
      return "Error";
  }
}

void raise(Fault fault, const char* message) {
  // A message may quote bytes from a damaged file.
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(message, std::strlen(message), "replace"));
  PyErr_SetObject(py::module_::import("omni_cpp.errors").attr(class_name(fault)).ptr(), text.ptr());
}

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error.fault(), error.what());
  } catch (const std::bad_alloc&) {
    raise(Fault::kDevice, "out of memory; close other programs or use a smaller context");
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate);
  bind_blocks(module.def_submodule("blocks"));
  bind_loading(module.def_submodule("loading"));
  bind_media(module.def_submodule("media"));
  bind_text(module.def_submodule("text"));
  bind_runtime(module.def_submodule("runtime"));
  bind_gpu(module.def_submodule("gpu"));
  bind_planning(module.def_submodule("planning"));
#ifdef OMNI_PROBE
  bind_probe(module.def_submodule("probe"));
#endif
}

}  // namespace omni::bindings
