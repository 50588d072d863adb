// What the files of the `_native` module share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <span>
#include <vector>

namespace omni::bindings {

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <typename T>
std::span<const T> to_span(const Array<T>& array) {
  return {array.data(), static_cast<size_t>(array.size())};
}

template <typename T>
std::vector<T> to_vector(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

template <typename T>
Array<T> to_array(const std::vector<T>& values) {
  return Array<T>(values.size(), values.data());
}

template <typename T>
Array<T> to_array(const std::vector<T>& values, py::ssize_t columns) {
  return Array<T>({static_cast<py::ssize_t>(values.size()) / columns, columns}, values.data());
}

// Each fills the submodule of its name.
void bind_runtime(py::module_ module);
void bind_planning(py::module_ module);
void bind_gpu(py::module_ module);
void bind_blocks(py::module_ module);
void bind_loading(py::module_ module);
void bind_media(py::module_ module);
void bind_text(py::module_ module);
void bind_probe(py::module_ module);  // only in a build for the tests; see tests/native/probe

}  // namespace omni::bindings
