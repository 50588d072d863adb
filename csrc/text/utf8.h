// UTF-8 that arrives in pieces.
#pragma once

#include <string>
#include <string_view>

namespace omni {

bool is_valid_utf8(std::string_view bytes);
// `text` must be valid.
size_t count_code_points(std::string_view text);
// Each maximal invalid part becomes U+FFFD.
std::u32string to_code_points(std::string_view bytes);
std::string to_utf8(std::u32string_view text);

// Turns bytes into valid text, holding back an unfinished character.
struct Utf8Stream {
  std::string held;

  std::string push(std::string_view bytes);
  // Gives up on an unfinished character, which becomes U+FFFD.
  std::string finish();
};

}  // namespace omni
