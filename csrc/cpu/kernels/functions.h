// Elementary functions on vectors, each within a few units of float32's last place.
#pragma once

#include "cpu/kernels/simd.h"
#include "ops/op.h"

namespace omni::cpu {
namespace {

constexpr float kLog2E = 1.44269504f;

// Coefficients from the highest power down.
template <typename... Rest>
OMNI_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = splat(first);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// Zero from -127 down, so that masked scores weigh nothing.
OMNI_INLINE Floats exp2(Floats x) {
  x = min(max(x, splat(-127.0f)), splat(126.0f));
  const Ints whole = round_to_ints(x);
  const Floats series = polynomial(x - to_floats(whole), 1.5403530e-4f, 1.3333558e-3f,
                                   9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f);
  return series * (Floats)((whole + 127) << 23);
}

// For x < 127, within 2e-4: enough for a result that becomes 16 bits.
OMNI_INLINE Floats rough_exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // its sum with x has the exponent in its last bits
  x = max(x, splat(-127.0f));
  const Floats rounded = x + kRounder;
  return polynomial(x - (rounded - kRounder), 0.0551717f, 0.2426112f, 0.6932610f, 0.9999281f) *
         (Floats)((Ints)rounded << 23);
}

OMNI_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }
OMNI_INLINE Floats times_sigmoid(Floats x, Floats logit) { return x / (1 + exp2(logit * -kLog2E)); }

// erfc by Abramowitz and Stegun 7.1.26.
OMNI_INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1.0f));
  const Floats tail =
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f) * t *
      exp(-z * z) * 0.5f;
  return x * (x > 0 ? 1 - tail : tail);
}

OMNI_INLINE Floats sine_squared(Floats x) {
  const Floats turns = to_floats(round_to_ints(x * 0.31830989f));
  x = fma(turns, splat(8.7422777e-8f), fma(turns, splat(-3.14159274f), x));  // pi in two parts
  const Floats sine = x * polynomial(x * x, -2.5052108e-8f, 2.7557319e-6f, -1.9841270e-4f,
                                     8.3333333e-3f, -0.16666667f, 1.0f);
  return sine * sine;
}

// Calls `loop` with a function (values, column, count) that applies the activation, so that the
// choice is made once and not for every vector.
template <typename Loop>
OMNI_INLINE void with_activation(const Activation& activation, const Loop& loop) {
  switch (activation.kind) {
    case Activation::kNone:
      return loop([](Floats x, int, int) { return x; });
    case Activation::kLeakyRelu:
      return loop([slope = activation.slope](Floats x, int, int) { return x > 0 ? x : x * slope; });
    case Activation::kElu:
      return loop([](Floats x, int, int) { return x > 0 ? x : exp(x) - 1; });
    case Activation::kGelu:
      return loop([](Floats x, int, int) { return gelu(x); });
    case Activation::kGeluTanh:
      return loop([](Floats x, int, int) {
        return times_sigmoid(x, x * fma(x * x, splat(0.07135482f), splat(1.5957691f)));
      });
    case Activation::kSilu:
      return loop([](Floats x, int, int) { return times_sigmoid(x, x); });
    case Activation::kMish:
      return loop([](Floats x, int, int) {
        const Floats power = exp(min(x, splat(20.0f)));
        const Floats grown = power * (power + 2);
        return x * grown / (grown + 2);
      });
    case Activation::kSnake:
      return loop([alphas = activation.alpha](Floats x, int column, int count) {
        const Floats alpha = load_some(alphas + column, count);
        return x + sine_squared(alpha * x) / (alpha + 1e-9f);
      });
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace omni::cpu
