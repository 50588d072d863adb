#include "text/utf8.h"

#include <algorithm>
#include <cstdint>

namespace omni {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

// A character, or a maximal part that is none.
struct Sequence {
  enum State { kValid, kInvalid, kUnfinished };
  State state;
  size_t length;
  char32_t code = kReplacement;
};

Sequence first_sequence(std::string_view bytes) {
  const uint8_t lead = bytes[0];
  if (lead < 0x80) return {Sequence::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Sequence::kInvalid, 1};

  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7F >> length);
  for (size_t i = 1; i < length; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size()) return {Sequence::kUnfinished, i};
    const uint8_t byte = bytes[i];
    if (byte < low || byte > high) return {Sequence::kInvalid, i};
    code = code << 6 | (byte & 0x3F);
  }
  return {Sequence::kValid, length, code};
}

void append(std::string& out, char32_t code) {
  constexpr uint8_t kLeadBits[] = {0x00, 0xC0, 0xE0, 0xF0};
  int rest = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  out.push_back(static_cast<char>(kLeadBits[rest] | code >> 6 * rest));
  while (rest-- > 0) out.push_back(static_cast<char>(0x80 | (code >> 6 * rest & 0x3F)));
}

}  // namespace

bool is_valid_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    if (sequence.state != Sequence::kValid) return false;
    bytes.remove_prefix(sequence.length);
  }
  return true;
}

size_t count_code_points(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::u32string to_code_points(std::string_view bytes) {
  std::u32string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    text.push_back(sequence.code);
    bytes.remove_prefix(sequence.length);
  }
  return text;
}

std::string to_utf8(std::u32string_view text) {
  std::string bytes;
  for (char32_t code : text) append(bytes, code);
  return bytes;
}

std::string Utf8Stream::push(std::string_view bytes) {
  held += bytes;
  std::string text;
  std::string_view rest = held;
  while (!rest.empty()) {
    const Sequence sequence = first_sequence(rest);
    if (sequence.state == Sequence::kUnfinished) break;
    append(text, sequence.code);
    rest.remove_prefix(sequence.length);
  }
  held.erase(0, held.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() {
  std::string text;
  if (!held.empty()) append(text, kReplacement);
  held.clear();
  return text;
}

}  // namespace omni
