// Byte-level BPE.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace omni {

using Token = int32_t;
using Tokens = std::vector<Token>;

// The `tokenizer.ggml.*` keys of a GGUF file. The views need only outlive the constructor.
struct Vocabulary {
  std::vector<std::string_view> tokens;  // in the byte alphabet, except the added ones
  std::vector<int32_t> types;            // 1 normal, 3 added and special, 4 added, 5 unused
  std::vector<std::string_view> merges;  // "left right", by rank
  std::string_view splitter;             // "qwen2" or "smollm"
};

class Tokenizer {
 public:
  explicit Tokenizer(const Vocabulary& vocabulary);

  // Without `special`, the spelling of an added token is ordinary text.
  Tokens encode(std::string_view text, bool special = false) const;
  // Always valid UTF-8: each maximal invalid part becomes U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special = false) const;

  // Empty for an id without a token.
  std::string_view bytes(Token token) const;
  // The token, added or not, whose bytes are exactly `spelling`.
  std::optional<Token> find(std::string_view spelling) const;
  bool is_added(Token token) const;
  bool is_special(Token token) const;
  int size() const;
};

}  // namespace omni
