#include "session/audio_stream.h"

#include "loader/memory_plan.h"

namespace omni {

nn::KvCache AudioStreamState::make_cache(Runtime& runtime, Arena& arena) {
  const AudioEncoder* encoder = runtime.model().networks().audio.get();
  if (!encoder) return {};
  runtime.require_memory(Stage::kAudio, audio_stream_bytes(runtime.model()),
                         "hearing a live stream", "close other sessions");
  const nn::KvCache cache(arena, encoder->cache_layout(), encoder->max_rows());
  arena.expect_sparse_use();
  return cache;
}

void AudioStreamState::pad_first(std::vector<float>& samples) {
  if (samples.size() < kFirstSamples)
    samples.insert(samples.begin(), kFirstSamples - samples.size(), 0.0f);
}

std::vector<InputToken> AudioStreamState::push(std::span<const float> samples) {
  const bool overlaps = mel.extra_frames() > 0;
  Media::Chunk chunk;
  chunk.skip = overlaps && mel.chunk_count() > 0;
  chunk.mel = mel.push(samples);
  const int stem_rows = (chunk.mel.size() / kMelBins + 1) / 2;
  if (cached_rows + stem_rows >= cache.capacity) cached_rows = 0;
  chunk.count = stem_rows - chunk.skip - overlaps;
  chunk.position = cached_rows;
  chunk.cache = cache;
  cached_rows += chunk.count;

  std::vector<InputToken> tokens;
  const int count =
      std::min(chunk.count / AudioEncoder::kPooledRows, audio_row_count(samples.size()));
  const auto media = std::make_shared<Media>(Media{std::move(chunk)});
  for (int index = 0; index < count; ++index) tokens.push_back({-2, media, index});
  return tokens;
}

}  // namespace omni
