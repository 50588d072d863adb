// The decoder's inputs. A token of a picture or a sound only points at its media, so a prompt can
// be laid out, counted and compared with a KV cache before any tower has run.
#pragma once

#include <span>

#include "nn/cache.h"
#include "prompt/message.h"

namespace omni {

// The input of one call of a tower, and its result once there is one.
struct Media {
  struct Views {
    ImagePart image;
    SlicePlan plan;

    // The overview, and then the slices.
    std::vector<Picture> cut() const;
  };
  // Up to 30 s of a whole clip.
  struct Piece {
    std::vector<float> samples;
    int padded_frames = 0;  // the length of the prompt's longest piece, which changes the result
    bool chunk_mask = true;
  };
  // About a second of a live stream. Positions are in the audio encoder's own rows.
  struct Chunk {
    std::vector<float> mel;
    int skip = 0, count = 0, position = 0;
    nn::KvCache cache;
  };

  std::variant<std::monostate, Views, Piece, Chunk> input;  // none if it came already encoded
  std::optional<std::vector<float>> embeddings;             // [tokens, width]
};

struct InputToken {
  // A text token's id. For media it is negative: odd for a picture, and even for sound. Within a
  // chat, equal keys mean equal embeddings.
  int64_t key;
  std::shared_ptr<Media> media = nullptr;
  int index = 0;  // among the media's tokens

  // The media must have been encoded.
  std::span<const float> embedding(size_t width) const {
    return std::span(*media->embeddings).subspan(index * width, width);
  }
};

// Control tokens count as text.
struct TokenCounts {
  int64_t text = 0, audio = 0, vision = 0;

  void add(std::span<const InputToken> tokens) {
    for (const InputToken& token : tokens)
      ++(token.key >= 0 ? text : token.key % 2 ? vision : audio);
  }
};

}  // namespace omni
