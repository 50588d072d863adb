// A live stream of sound on its way through the mel features and the cached encoder.
#pragma once

#include "media/mel.h"
#include "prompt/input_token.h"
#include "session/archive.h"

namespace omni {

// A plain value, apart from the cache's memory. Chunks must be encoded in the order they are made.
struct AudioStreamState {
  // A stream's first input is padded to this length with zeros in front.
  static constexpr size_t kFirstSamples = 16560;

  static nn::KvCache make_cache(Runtime& runtime, Arena& arena);
  static void pad_first(std::vector<float>& samples);

  // The tokens of the next chunk.
  std::vector<InputToken> push(std::span<const float> samples);

  void fields(Archive& archive) {
    archive(mel, cached_rows);
    archive.cache(Stage::kAudio, cache, cached_rows);
  }

  nn::KvCache cache;
  MelStream mel;
  int cached_rows = 0;
};

}  // namespace omni
