#include "media/mel.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "media/filter_bank.h"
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

const FilterBank& triangles() {
  static const FilterBank made = slaney_filters(kMelBins, kFrameSamples, kInputRate);
  return made;
}

// Writes a logarithm for each filter on one frame of `signal`, whose ends are mirrored, and returns
// the greatest.
float log_mel_frame(std::span<const float> signal, int frame, float* out,
                    const FilterBank& filters = triangles()) {
  const int start = frame * kHopSamples - kFrameSamples / 2;
  float edge[kFrameSamples];
  const bool inside = start >= 0 && start + kFrameSamples <= std::ssize(signal);
  for (int i = 0; !inside && i < kFrameSamples; ++i) edge[i] = mirrored(signal, start + i);
  const auto power = power_spectrum(inside ? &signal[start] : edge);

  float* next = out;
  for (const Triangle& filter : filters)
    *next++ = static_cast<float>(std::log10(std::max(filter(power), 1e-10)));
  return *std::max_element(out, next);
}

void to_features(std::vector<float>& logarithms, float floor) {
  for (float& value : logarithms) value = (std::max(value, floor) + 4) / 4;
}

std::vector<float> floored_mel(std::span<const float> signal, const FilterBank& filters) {
  const int frames = static_cast<int>(signal.size()) / kHopSamples;
  std::vector<float> mel(frames * filters.size());
  float peak = kNoFloor;
  for (int frame = 0; frame < frames; ++frame) {
    peak = std::max(peak, log_mel_frame(signal, frame, &mel[frame * filters.size()], filters));
  }
  to_features(mel, peak - kFloorDecades);
  return mel;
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
  std::vector<float> mel = floored_mel(signal, triangles());
  mel.resize((samples.size() + kHopSamples - 1) / kHopSamples * kMelBins);
  return mel;
}

std::vector<float> speech_tokenizer_mel(std::span<const float> samples) {
  check_samples(samples);
  return floored_mel(samples, slaney_filters(kTokenizerMelBins, kFrameSamples, kInputRate));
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
