// Finds stop strings in text that arrives in pieces.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace omni {

class StopStrings {
 public:
  // Empty strings are passed over. Throws if there are too many, or one is too long.
  explicit StopStrings(std::span<const std::string> strings = {});

  // Returns the text that is now known to precede any stop string. What may be the start of one is
  // held back. `text` must be whole characters.
  std::string push(std::string_view text);
  // Returns what was held back, since no more text will come.
  std::string finish();

  bool has_matched() const { return has_matched_; }

 private:
  std::vector<std::string> strings_;
  std::string held_;
  bool has_matched_ = false;
};

}  // namespace omni
