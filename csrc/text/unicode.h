// The Unicode properties and the normal form that tokenizing needs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace omni {

// \p{L}, \p{N}, White_Space and the rest.
enum class CharClass : uint8_t { kLetter, kNumber, kSpace, kOther };

CharClass char_class(char32_t code);
std::u32string to_nfc(std::u32string_view text);

}  // namespace omni
