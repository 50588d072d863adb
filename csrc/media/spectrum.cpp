// A real FFT in double: quiet bins beside loud ones still have their digits after the logarithm.
#include "media/spectrum.h"

#include <cmath>
#include <numbers>

namespace omni {
namespace {

// Even and odd samples are the two parts of one complex signal of this length, 5 * 5 * 4 * 2.
constexpr int kPoints = kFrameSamples / 2;

// std::complex multiplies through a library call that looks for infinities.
struct Complex {
  double re, im;
};

Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
Complex operator*(Complex a, double b) { return {a.re * b, a.im * b}; }
Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
Complex times_minus_i(Complex a) { return {a.im, -a.re}; }

// exp(-2πik / kFrameSamples) for each k.
using Roots = std::array<Complex, kFrameSamples>;

Roots make_roots() {
  Roots roots;
  for (int k = 0; k < kFrameSamples; ++k) {
    const double angle = 2 * std::numbers::pi * k / kFrameSamples;
    roots[k] = {std::cos(angle), -std::sin(angle)};
  }
  return roots;
}

std::array<Complex, 2> small_dft(const std::array<Complex, 2>& x, const Roots&) {
  return {x[0] + x[1], x[0] - x[1]};
}

std::array<Complex, 4> small_dft(const std::array<Complex, 4>& x, const Roots&) {
  const Complex even_sum = x[0] + x[2], even_difference = x[0] - x[2];
  const Complex odd_sum = x[1] + x[3], odd_difference = times_minus_i(x[1] - x[3]);
  return {even_sum + odd_sum, even_difference + odd_difference, even_sum - odd_sum,
          even_difference - odd_difference};
}

std::array<Complex, 5> small_dft(const std::array<Complex, 5>& x, const Roots& roots) {
  const Complex one = roots[kFrameSamples / 5], two = roots[2 * kFrameSamples / 5];
  const Complex outer_sum = x[1] + x[4], outer_difference = times_minus_i(x[4] - x[1]);
  const Complex inner_sum = x[2] + x[3], inner_difference = times_minus_i(x[3] - x[2]);
  const Complex cosines_one = x[0] + outer_sum * one.re + inner_sum * two.re;
  const Complex cosines_two = x[0] + outer_sum * two.re + inner_sum * one.re;
  const Complex sines_one = outer_difference * one.im + inner_difference * two.im;
  const Complex sines_two = outer_difference * two.im - inner_difference * one.im;
  return {x[0] + outer_sum + inner_sum, cosines_one + sines_one, cosines_two + sines_two,
          cosines_two - sines_two, cosines_one - sines_one};
}

// One step of Stockham's FFT: `kStride` interleaved transforms become kStride * kRadix shorter
// ones.
template <int kRadix, int kStride>
void split_transforms(const Complex* in, Complex* out, const Roots& roots) {
  constexpr int kLength = kPoints / kStride / kRadix;
  for (int position = 0; position < kLength; ++position) {
    for (int transform = 0; transform < kStride; ++transform) {
      std::array<Complex, kRadix> values;
      for (int i = 0; i < kRadix; ++i)
        values[i] = in[kStride * (position + kLength * i) + transform];
      values = small_dft(values, roots);
      Complex* first = out + kStride * kRadix * position + transform;
      first[0] = values[0];
      for (int i = 1; i < kRadix; ++i) {
        first[kStride * i] = values[i] * roots[2 * kStride * position * i];
      }
    }
  }
}

}  // namespace

std::array<double, kSpectrumBins> power_spectrum(const float* samples) {
  static const Roots roots = make_roots();
  const auto windowed = [&](int i) { return samples[i] * (0.5 - 0.5 * roots[i].re); };

  Complex packed[kPoints], spare[kPoints];
  for (int i = 0; i < kPoints; ++i) packed[i] = {windowed(2 * i), windowed(2 * i + 1)};
  split_transforms<5, 1>(packed, spare, roots);
  split_transforms<5, 5>(spare, packed, roots);
  split_transforms<4, 25>(packed, spare, roots);
  split_transforms<2, 100>(spare, packed, roots);

  std::array<double, kSpectrumBins> power;
  for (int bin = 0; bin < kSpectrumBins; ++bin) {
    const Complex value = packed[bin % kPoints], opposite = packed[(kPoints - bin) % kPoints];
    const Complex conjugate{opposite.re, -opposite.im};
    const Complex sum = (value + conjugate + times_minus_i(value - conjugate) * roots[bin]) * 0.5;
    power[bin] = sum.re * sum.re + sum.im * sum.im;
  }
  return power;
}

PowerSpectrum::PowerSpectrum(int points) : roots_(points) {
  for (int k = 0; k < points; ++k) roots_[k] = std::polar(1.0, -2 * std::numbers::pi * k / points);
}

std::vector<double> PowerSpectrum::operator()(std::span<const double> frame) const {
  std::vector<std::complex<double>> values(roots_.size());
  transform(frame.data(), 1, values);
  std::vector<double> power(values.size() / 2 + 1);
  for (size_t bin = 0; bin < power.size(); ++bin) power[bin] = std::norm(values[bin]);
  return power;
}

// The DFT of every `stride`-th input: halved while its length is even, and then summed directly.
void PowerSpectrum::transform(const double* in, size_t stride,
                              std::span<std::complex<double>> out) const {
  const size_t length = out.size(), half = length / 2;
  if (length % 2) {
    for (size_t k = 0; k < length; ++k) {
      out[k] = 0;
      for (size_t i = 0; i < length; ++i)
        out[k] += in[i * stride] * roots_[i * k % length * stride];
    }
    return;
  }
  transform(in, 2 * stride, out.first(half));
  transform(in + stride, 2 * stride, out.last(half));
  for (size_t k = 0; k < half; ++k) {
    const std::complex<double> odd = out[half + k] * roots_[k * stride];
    out[half + k] = out[k] - odd;
    out[k] += odd;
  }
}

}  // namespace omni
