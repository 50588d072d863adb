// A view of a float32 matrix in a backend's memory. Activations are [time, channels].
#pragma once

#include <cstdint>

namespace omni {

struct Tensor {
  float* data = nullptr;
  int rows = 0;
  int columns = 0;
  int64_t stride = 0;  // floats from one row to the next; 0 repeats a single row

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return static_cast<int64_t>(rows) * columns; }
  bool is_dense() const { return stride == columns || rows <= 1; }
  float* row(int index) const { return data + index * stride; }

  Tensor slice_rows(int first, int count) const { return {row(first), count, columns, stride}; }
  Tensor first_rows(int count) const { return slice_rows(0, count); }
  Tensor last_rows(int count) const { return slice_rows(rows - count, count); }
  Tensor slice_columns(int first, int count) const { return {data + first, rows, count, stride}; }
  // Rows first, first + step, and so on, one from each whole group of `step`.
  Tensor every(int step, int first) const {
    return {row(first), rows / step, columns, stride * step};
  }
  // The first row, `count` times.
  Tensor repeated(int count) const { return {data, count, columns, 0}; }
  // The same values in rows of another length. The tensor must be dense.
  Tensor with_columns(int count) const {
    return {data, static_cast<int>(size() / count), count, count};
  }
};

}  // namespace omni
