// What the tuned ops work with, and their entry points.
#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "ops/backend.h"

namespace omni::cpu {

struct Machine {
  const Kernels& kernels;
  ThreadPool& pool;
  Precision precision;
};

// A run of outputs of one type, as panels.
struct PackedPart {
  bool quantized;
  Dense format;       // of dense panels
  DType dtype;        // of quantized panels
  Rounding rounding;  // of the activations that those meet
  int outputs;
  int panels;
  size_t panel_bytes;
  std::byte* data;

  size_t bytes() const { return panels * panel_bytes; }
};
using PackedParts = std::vector<PackedPart>;

inline int divide_up(int64_t count, int step) {
  return static_cast<int>((count + step - 1) / step);
}

// Of a row or a tap in Dense::kShorts.
inline int short_words(int inputs) { return divide_up(inputs, 2) + 1; }

// The fewest rows of this length that are worth handing to another thread.
inline int row_grain(int columns) { return divide_up(8192, columns + 1); }

// Of a source whose parts have one type. It has no `data` yet.
PackedPart plan_part(const Kernels& kernels, Precision precision, const MatrixSource& source);
Matrix pack(const Machine& machine, const MatrixSource& source, Arena& arena);
void linear(const Machine& machine, const op::Linear& op, Arena& scratch);
void append(const Machine& machine, const op::Append& op);
// False if the shape has no kernel.
bool attend(const Machine& machine, const op::Attend& op);

}  // namespace omni::cpu
