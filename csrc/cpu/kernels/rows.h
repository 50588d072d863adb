// Kernels that go once along a row: staging, norms and the epilogue of a product.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/functions.h"

namespace omni::cpu {
namespace {

void stage(Dense format, const Activation& before, const float* x, int count, float* words) {
  with_activation(before, [=](auto activate) {
    const auto read = [=](int i) {
      return i < count ? activate(load_some(x + i, count - i), i, count - i) : Floats{};
    };
    if (kHasPairs && format == Dense::kPairs) {
      for (int i = 0; i < count; i += 2 * kLanes) {
        store_some(words + i / 2, to_pairs(read(i), read(i + kLanes)), (count - i + 1) / 2);
      }
    } else {
      for (int i = 0; i < count; i += kLanes) store_some(words + i, read(i), count - i);
    }
  });
}

void finish(const op::Linear& op, float* sums, int width, int row, int rows, int column,
            int columns) {
  with_activation(op.after, [&](auto activate) {
    const Tensor y = op.y, residual = op.residual;
    const float *bias = op.bias, *gate = op.gate;
    for (int r = 0; r < rows; ++r) {
      for (int i = 0; i < columns; i += kLanes) {
        const int at = column + i, count = columns - i;
        Floats value = load(sums + r * width + i);
        if (bias) value += load_some(bias + at, count);
        value = activate(value, at, count);
        if (gate) value *= load_some(gate + at, count);
        if (residual.data)
          value += load_some(residual.data + (row + r) * residual.stride + at, count);
        store_some(y.data + (row + r) * y.stride + at, value, count);
      }
    }
  });
}

void normalize(const Norm& norm, const Activation& after, const float* x, int count, float* y) {
  if (norm.kind == Norm::kNone) return;
  const int whole = count / kLanes * kLanes;
  float mean = 0;
  if (norm.kind == Norm::kLayer) {
    Floats sums = load_some(x + whole, count - whole);
    for (int i = 0; i < whole; i += kLanes) sums += load(x + i);
    mean = sum_lanes(sums) / count;
  }
  Floats squares = {};
  for (int i = 0; i < whole; i += kLanes)
    squares = fma(load(x + i) - mean, load(x + i) - mean, squares);
  float total = sum_lanes(squares);
  for (int i = whole; i < count; ++i) total += (x[i] - mean) * (x[i] - mean);

  const bool unit = norm.kind == Norm::kUnitLength;
  const float root = __builtin_sqrtf(unit ? total : total / count + norm.epsilon);
  const float factor = 1 / (unit && root < norm.epsilon ? norm.epsilon : root);
  with_activation(after, [=, weight = norm.weight, bias = norm.bias](auto activate) {
    for (int i = 0; i < count; i += kLanes) {
      Floats value = (load_some(x + i, count - i) - mean) * factor;
      if (weight) value *= load_some(weight + i, count - i);
      if (bias) value += load_some(bias + i, count - i);
      store_some(y + i, activate(value, i, count - i), count - i);
    }
  });
}

void swiglu(const float* gate, const float* up, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats logit = load_some(gate + i, count - i);
    store_some(y + i, times_sigmoid(logit, logit) * load_some(up + i, count - i), count - i);
  }
}

void store_half(const float* x, int count, uint16_t* y) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store_halves(y + i, load(x + i));
  uint16_t tail[kLanes];
  store_halves(tail, load_some(x + i, count - i));
  for (int lane = 0; i + lane < count; ++lane) y[i + lane] = tail[lane];
}

}  // namespace
}  // namespace omni::cpu
