#include "media/filter_bank.h"

#include <algorithm>
#include <cmath>

namespace omni {
namespace {

constexpr double kTopHertz = 8000;
constexpr double kKaldiBottomHertz = 20;

// Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there.
double slaney_to_hertz(double mel) {
  return mel < 15 ? 200 * mel / 3 : 1000 * std::pow(6.4, (mel - 15) / 27);
}

double hertz_to_kaldi(double hertz) { return 1127 * std::log1p(hertz / 700); }

// `edge` and `place` put the filters' corners and the bins on one axis.
template <typename Edge, typename Place>
FilterBank make_triangles(int count, int points, bool unit_area, Edge edge, Place place) {
  FilterBank bank(count);
  for (int filter = 0; filter < count; ++filter) {
    const double low = edge(filter), centre = edge(filter + 1), high = edge(filter + 2);
    Triangle& triangle = bank[filter];
    for (int bin = 0; bin <= points / 2; ++bin) {
      const double x = place(bin);
      const double height = std::min((x - low) / (centre - low), (high - x) / (high - centre));
      if (height <= 0) continue;
      if (triangle.weights.empty()) triangle.first_bin = bin;
      triangle.weights.push_back(unit_area ? height * 2 / (high - low) : height);
    }
  }
  return bank;
}

}  // namespace

FilterBank slaney_filters(int count, int points, int rate) {
  const double top = 15 + 27 * std::log(kTopHertz / 1000) / std::log(6.4);
  return make_triangles(
      count, points, true, [&](int index) { return slaney_to_hertz(top * index / (count + 1)); },
      [&](int bin) { return 1.0 * bin * rate / points; });
}

FilterBank kaldi_filters(int count, int points, int rate) {
  const double bottom = hertz_to_kaldi(kKaldiBottomHertz), top = hertz_to_kaldi(kTopHertz);
  return make_triangles(
      count, points, false,
      [&](int index) { return bottom + (top - bottom) * index / (count + 1); },
      [&](int bin) { return hertz_to_kaldi(1.0 * bin * rate / points); });
}

}  // namespace omni
