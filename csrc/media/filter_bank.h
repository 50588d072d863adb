// Triangular filters over the bins of a spectrum.
#pragma once

#include <span>
#include <vector>

namespace omni {

struct Triangle {
  int first_bin = 0;
  std::vector<double> weights;

  double operator()(std::span<const double> spectrum) const {
    double sum = 0;
    int bin = first_bin;
    for (double weight : weights) sum += weight * spectrum[bin++];
    return sum;
  }
};

using FilterBank = std::vector<Triangle>;

// Both reach up to 8 kHz, over the DFT of `points` samples at `rate`.
FilterBank slaney_filters(int count, int points, int rate);  // triangles in hertz, of unit area
FilterBank kaldi_filters(int count, int points, int rate);   // triangles in mel, of unit height

}  // namespace omni
