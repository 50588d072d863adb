#include "session/recent_frames.h"

#include <algorithm>

namespace omni {
namespace {

// A second of video has a frame, and perhaps a stack of further frames as a second picture.
constexpr size_t kKeptPictures = 2;

// The digests only tell quickly that two pictures differ, and the pixels decide the rest. Only a
// chat shrinks its pictures, so these have theirs.
bool are_alike(const Media& first, const Media& second) {
  const auto& a = std::get<Media::Views>(first.input);
  const auto& b = std::get<Media::Views>(second.input);
  return a.image.digest == b.image.digest && a.plan.columns == b.plan.columns &&
         a.plan.rows == b.plan.rows && *a.image.picture == *b.image.picture;
}

}  // namespace

std::vector<InputToken> RecentFrames::share(std::span<const InputToken> tokens) {
  std::vector<InputToken> shared(tokens.begin(), tokens.end());
  std::shared_ptr<Media> given, chosen;
  for (InputToken& token : shared) {
    if (!token.media || !std::holds_alternative<Media::Views>(token.media->input)) continue;
    if (token.media != given) chosen = find_or_keep(given = token.media);
    token.media = chosen;
  }
  return shared;
}

std::shared_ptr<Media> RecentFrames::find_or_keep(const std::shared_ptr<Media>& picture) {
  const auto found =
      std::ranges::find_if(pictures_, [&](const auto& kept) { return are_alike(*kept, *picture); });
  pictures_.push_back(found == pictures_.end() ? picture : std::shared_ptr(*found));
  if (pictures_.size() > kKeptPictures) pictures_.pop_front();
  return pictures_.back();
}

}  // namespace omni
