// Whisper's log-mel features, of whole clips and of streams.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace omni {

inline constexpr int kInputRate = 16000;
inline constexpr int kMelBins = 80;
inline constexpr int kPieceSamples = 30 * kInputRate;

// How many decoder rows a clip is worth.
inline int audio_row_count(int64_t samples) { return static_cast<int>((samples + 319) / 320 / 5); }

// [ceil(samples / 160), kMelBins], floored, for a piece of at most kPieceSamples.
std::vector<float> offline_mel(std::span<const float> samples);

// The features of a live stream, a chunk (normally a second) at a time. It is a plain value.
class MelStream {
 public:
  // `extra_frames` overlap each side of a chunk: 2 in duplex, 0 in streaming.
  explicit MelStream(int extra_frames = 0);

  // Appends `samples` and returns the next chunk's frames, [frames, kMelBins].
  std::vector<float> push(std::span<const float> samples);

  int extra_frames() const;
  int chunk_count() const;
  int buffered_samples() const;
};

}  // namespace omni
