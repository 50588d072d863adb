// Spares a live session the encoding of a frame that has not changed, such as a shared screen's.
#pragma once

#include <deque>

#include "prompt/input_token.h"

namespace omni {

class RecentFrames {
 public:
  // Returns the same tokens, except that those of a picture that was just seen refer to the media
  // of that earlier one, and so to its embeddings. The tower would compute the very same again.
  std::vector<InputToken> share(std::span<const InputToken> tokens);

 private:
  std::shared_ptr<Media> find_or_keep(const std::shared_ptr<Media>& picture);

  std::deque<std::shared_ptr<Media>> pictures_;  // the oldest first
};

}  // namespace omni
