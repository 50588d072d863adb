#include "media/mel.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "base/error.h"
#include "media/spectrum.h"

namespace omni {
namespace {

constexpr int kHopSamples = 160;
constexpr int kChunkFrames = kInputRate / kHopSamples;
constexpr int kDropSamples = 10 * kInputRate;
constexpr int kDropFrames = kDropSamples / kHopSamples;
constexpr size_t kStreamFloorSamples = 5 * kInputRate;  // a younger stream has no floor
constexpr float kFloorDecades = 8;
constexpr float kNoFloor = -std::numeric_limits<float>::infinity();

struct Triangle {
  int first_bin = 0;
  std::vector<double> weights;
};

// Slaney's scale is linear up to 1 kHz, which is 15 mel, and logarithmic from there.
double mel_to_hertz(double mel) {
  return mel < 15 ? 200 * mel / 3 : 1000 * std::pow(6.4, (mel - 15) / 27);
}

std::array<Triangle, kMelBins> make_triangles() {
  const double top_mel = 15 + 27 * std::log(kInputRate / 2000.0) / std::log(6.4);
  const auto edge = [&](int index) { return mel_to_hertz(top_mel * index / (kMelBins + 1)); };
  std::array<Triangle, kMelBins> triangles;
  for (int filter = 0; filter < kMelBins; ++filter) {
    const double low = edge(filter), centre = edge(filter + 1), high = edge(filter + 2);
    Triangle& triangle = triangles[filter];
    for (int bin = 0; bin < kSpectrumBins; ++bin) {
      const double hertz = 1.0 * bin * kInputRate / kFrameSamples;
      const double height =
          std::min((hertz - low) / (centre - low), (high - hertz) / (high - centre));
      if (height <= 0) continue;
      if (triangle.weights.empty()) triangle.first_bin = bin;
      triangle.weights.push_back(height * 2 / (high - low));
    }
  }
  return triangles;
}

const std::array<Triangle, kMelBins>& triangles() {
  static const auto made = make_triangles();
  return made;
}

// Writes the kMelBins logarithms of one frame of `signal`, whose ends are mirrored, and returns
// the greatest.
float log_mel_frame(std::span<const float> signal, int frame, float* out) {
  const int length = static_cast<int>(signal.size());
  const int start = frame * kHopSamples - kFrameSamples / 2;
  float mirrored[kFrameSamples];
  const bool inside = start >= 0 && start + kFrameSamples <= length;
  for (int i = 0; !inside && i < kFrameSamples; ++i) {
    const int period = 2 * (length - 1), phase = std::abs(start + i) % period;
    mirrored[i] = signal[std::min(phase, period - phase)];
  }
  const auto power = power_spectrum(inside ? &signal[start] : mirrored);

  float* next = out;
  for (const Triangle& triangle : triangles()) {
    double sum = 0;
    int bin = triangle.first_bin;
    for (double weight : triangle.weights) sum += weight * power[bin++];
    *next++ = static_cast<float>(std::log10(std::max(sum, 1e-10)));
  }
  return *std::max_element(out, next);
}

void to_features(std::vector<float>& logarithms, float floor) {
  for (float& value : logarithms) value = (std::max(value, floor) + 4) / 4;
}

void check_samples(std::span<const float> samples) {
  OMNI_CHECK(samples.size() <= kPieceSamples, "a piece of sound has at most ", kPieceSamples,
             " samples, not ", samples.size());
  OMNI_REQUIRE(std::ranges::all_of(samples, [](float sample) { return std::isfinite(sample); }),
               kMedia, "the sound has NaN or infinite samples; replace them with zeros");
}

}  // namespace

std::vector<float> mel_filters() {
  std::vector<float> filters(kMelBins * kSpectrumBins);
  for (int filter = 0; filter < kMelBins; ++filter) {
    const Triangle& triangle = triangles()[filter];
    std::ranges::copy(triangle.weights, &filters[filter * kSpectrumBins + triangle.first_bin]);
  }
  return filters;
}

std::vector<float> offline_mel(std::span<const float> samples) {
  check_samples(samples);
  // The reference pads to 30 s. Frames past these 600 zeros are silent and cannot move the floor.
  std::vector<float> signal(std::min<size_t>(samples.size() + 600, kPieceSamples));
  std::ranges::copy(samples, signal.begin());

  const int frames = static_cast<int>(signal.size()) / kHopSamples;
  std::vector<float> mel(frames * kMelBins);
  float peak = kNoFloor;
  for (int frame = 0; frame < frames; ++frame) {
    peak = std::max(peak, log_mel_frame(signal, frame, &mel[frame * kMelBins]));
  }
  mel.resize((samples.size() + kHopSamples - 1) / kHopSamples * kMelBins);
  to_features(mel, peak - kFloorDecades);
  return mel;
}

MelStream::MelStream(int extra_frames) : extra_frames_(extra_frames) {
  OMNI_CHECK(extra_frames >= 0 && extra_frames <= kChunkFrames, "a chunk cannot overlap by ",
             extra_frames, " frames");
}

std::vector<float> MelStream::push(std::span<const float> samples) {
  check_samples(samples);
  // The last frame so far may have seen the mirrored end, where real samples now follow.
  if (!peaks_.empty()) peaks_.pop_back();
  samples_.insert(samples_.end(), samples.begin(), samples.end());
  bool dropped = false;
  for (; samples_.size() >= kPieceSamples; dropped = true) {
    samples_.erase(samples_.begin(), samples_.begin() + kDropSamples);
    peaks_.erase(peaks_.begin(), peaks_.begin() + std::min<size_t>(kDropFrames, peaks_.size()));
    next_frame_ -= kDropFrames;
  }

  const int frames = buffered_samples() / kHopSamples;
  const int known = static_cast<int>(peaks_.size());
  const int first = std::clamp(next_frame_ - extra_frames_, 0, frames);
  const int end = std::clamp(next_frame_ + kChunkFrames + extra_frames_, first, frames);
  peaks_.resize(frames);
  std::vector<float> mel((end - first) * kMelBins);
  float unused[kMelBins];
  for (int frame = 0; frame < frames; ++frame) {
    if (frame >= first && frame < end) {
      peaks_[frame] = log_mel_frame(samples_, frame, &mel[(frame - first) * kMelBins]);
    } else if (frame >= known || (dropped && frame < 2)) {  // those two see the mirrored front
      peaks_[frame] = log_mel_frame(samples_, frame, unused);
    }
  }
  const bool floored = samples_.size() >= kStreamFloorSamples;
  to_features(mel, floored ? std::ranges::max(peaks_) - kFloorDecades : kNoFloor);
  next_frame_ += kChunkFrames;
  ++chunk_count_;
  return mel;
}

}  // namespace omni
