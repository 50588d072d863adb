#include "media/voice_features.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "media/filter_bank.h"
#include "media/mel.h"
#include "media/spectrum.h"

namespace omni {
namespace {

using std::numbers::pi;

double hann(int index, int period) { return 0.5 - 0.5 * std::cos(2 * pi * index / period); }

}  // namespace

std::vector<float> resample(std::span<const float> samples, int from_rate, int to_rate) {
  OMNI_CHECK(from_rate > 0 && to_rate > 0, "cannot resample from ", from_rate, " Hz to ", to_rate,
             " Hz");
  if (from_rate == to_rate) return {samples.begin(), samples.end()};
  constexpr int kZeroCrossings = 6;
  const double cutoff = 0.99 * std::min(from_rate, to_rate) / from_rate;
  const double reach = kZeroCrossings / cutoff;  // in input samples
  const int64_t length = std::ssize(samples);
  std::vector<float> result((length * to_rate + from_rate - 1) / from_rate);
  for (size_t j = 0; j < result.size(); ++j) {
    const double centre = static_cast<double>(j) * from_rate / to_rate;
    const int64_t first = std::max<int64_t>(std::ceil(centre - reach), 0);
    const int64_t last = std::min<int64_t>(std::floor(centre + reach), length - 1);
    double sum = 0;
    for (int64_t i = first; i <= last; ++i) {
      const double angle = pi * cutoff * (i - centre);
      const double taper = std::cos(angle / (2 * kZeroCrossings));
      sum += samples[i] * (angle == 0 ? 1 : std::sin(angle) / angle) * taper * taper;
    }
    result[j] = static_cast<float>(cutoff * sum);
  }
  return result;
}

std::vector<float> prompt_mel(std::span<const float> samples, int frames) {
  constexpr int kPoints = 1920, kHopSamples = 480, kMargin = (kPoints - kHopSamples) / 2;
  OMNI_CHECK(samples.size() > kMargin && frames >= 0, "cannot make ", frames,
             " frames of prompt mel from ", samples.size(), " samples");
  const FilterBank filters = slaney_filters(kVoiceBins, kPoints, kPromptRate);
  const PowerSpectrum transform(kPoints);
  const int64_t last_frame = std::ssize(samples) / kHopSamples - 1;

  std::vector<float> mel;
  std::vector<double> windowed(kPoints);
  for (int64_t frame = 0; frame < frames; ++frame) {
    const int64_t start = std::min(frame, last_frame) * kHopSamples - kMargin;
    for (int i = 0; i < kPoints; ++i) windowed[i] = mirrored(samples, start + i) * hann(i, kPoints);
    std::vector<double> magnitudes = transform(windowed);
    for (double& value : magnitudes) value = std::sqrt(value + 1e-9);
    for (const Triangle& filter : filters)
      mel.push_back(static_cast<float>(std::log(std::max(filter(magnitudes), 1e-5))));
  }
  return mel;
}

std::vector<float> speaker_fbank(std::span<const float> samples) {
  constexpr int kPoints = 512, kHopSamples = 160;
  OMNI_CHECK(samples.size() >= kFrameSamples, "a filter bank needs ", kFrameSamples,
             " samples, not ", samples.size());
  const FilterBank filters = kaldi_filters(kVoiceBins, kPoints, kInputRate);
  const PowerSpectrum transform(kPoints);
  const size_t frames = (samples.size() - kFrameSamples) / kHopSamples + 1;
  std::vector<double> window(kFrameSamples);
  for (int i = 0; i < kFrameSamples; ++i) window[i] = std::pow(hann(i, kFrameSamples - 1), 0.85);

  std::vector<float> fbank(frames * kVoiceBins);
  std::vector<double> windowed(kPoints), means(kVoiceBins);
  for (size_t frame = 0; frame < frames; ++frame) {
    const std::span<const float> x = samples.subspan(frame * kHopSamples, kFrameSamples);
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / kFrameSamples;
    for (int i = 0; i < kFrameSamples; ++i)
      windowed[i] = (x[i] - mean - 0.97 * (x[std::max(i - 1, 0)] - mean)) * window[i];
    const std::vector<double> power = transform(windowed);
    for (int bin = 0; bin < kVoiceBins; ++bin) {
      const double value = std::log(std::max(filters[bin](power), 0x1p-23));
      fbank[frame * kVoiceBins + bin] = static_cast<float>(value);
      means[bin] += value / frames;
    }
  }
  for (size_t i = 0; i < fbank.size(); ++i) fbank[i] -= static_cast<float>(means[i % kVoiceBins]);
  return fbank;
}

}  // namespace omni
