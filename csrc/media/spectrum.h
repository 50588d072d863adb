// The power spectrum of one frame of the log-mel features.
#pragma once

#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <vector>

namespace omni {

inline constexpr int kFrameSamples = 400;
inline constexpr int kSpectrumBins = kFrameSamples / 2 + 1;

// re² + im² of the DFT of `samples` (kFrameSamples of them) under a periodic Hann window.
std::array<double, kSpectrumBins> power_spectrum(const float* samples);

// re² + im² of the DFT at other lengths, with no window. It is quick if the length's odd part is
// small.
class PowerSpectrum {
 public:
  explicit PowerSpectrum(int points);

  // `frame` has `points` values, and the result has points / 2 + 1.
  std::vector<double> operator()(std::span<const double> frame) const;

 private:
  void transform(const double* in, size_t stride, std::span<std::complex<double>> out) const;

  std::vector<std::complex<double>> roots_;  // exp(-2πik / points) for each k
};

// A sample of a signal of at least two, which is mirrored about its first and its last.
inline float mirrored(std::span<const float> signal, int64_t index) {
  const int64_t period = 2 * (std::ssize(signal) - 1), phase = std::abs(index) % period;
  return signal[std::min(phase, period - phase)];
}

}  // namespace omni
