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

// Slaney's filters, [kMelBins, 201].
std::vector<float> mel_filters();

// [ceil(samples / 160), kMelBins], floored, for a piece of at most kPieceSamples.
std::vector<float> offline_mel(std::span<const float> samples);

// The same features as the speech tokenizer takes them: [samples / 160, kTokenizerMelBins], of a
// piece that is not padded.
inline constexpr int kTokenizerMelBins = 128;
std::vector<float> speech_tokenizer_mel(std::span<const float> samples);

// The features of a live stream, a chunk (normally a second) at a time. It is a plain value.
class MelStream {
 public:
  // `extra_frames` overlap each side of a chunk: 2 in duplex, 0 in streaming.
  explicit MelStream(int extra_frames = 0);

  // Appends `samples` and returns the next chunk's frames, [frames, kMelBins].
  std::vector<float> push(std::span<const float> samples);

  int extra_frames() const { return extra_frames_; }
  int chunk_count() const { return chunk_count_; }
  int buffered_samples() const { return static_cast<int>(samples_.size()); }

  template <typename Visit>
  void fields(Visit& visit) {
    visit(extra_frames_, chunk_count_, next_frame_, samples_, peaks_);
  }

 private:
  int extra_frames_;
  int chunk_count_ = 0;
  int next_frame_ = 0;          // where the next chunk starts, counted from the buffer's front
  std::vector<float> samples_;  // the newest 20 to 30 s
  std::vector<float> peaks_;    // each buffered frame's greatest log-mel value
};

}  // namespace omni
