// The power spectrum of one frame of the log-mel features.
#pragma once

#include <array>

namespace omni {

inline constexpr int kFrameSamples = 400;
inline constexpr int kSpectrumBins = kFrameSamples / 2 + 1;

// re² + im² of the DFT of `samples` (kFrameSamples of them) under a periodic Hann window.
std::array<double, kSpectrumBins> power_spectrum(const float* samples);

}  // namespace omni
