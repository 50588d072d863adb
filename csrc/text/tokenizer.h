// Byte-level BPE.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/splitter.h"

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
  // Invalid UTF-8 is read as U+FFFD.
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

 private:
  enum Type : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused };

  struct Merge {
    int32_t rank;
    Token result;
  };

  void read_tokens(const Vocabulary& vocabulary);
  void read_merges(const Vocabulary& vocabulary);
  Type type(Token token) const;

  // The longest added token that `text` starts with.
  std::optional<Token> match_added(std::string_view text) const;
  void encode_ordinary(std::string_view text, Tokens& out) const;
  void encode_piece(std::string_view piece, Tokens& out) const;

  Splitter splitter_;
  std::vector<std::string> bytes_;
  std::vector<Type> types_;
  std::unordered_map<std::string, Token> normal_;  // by bytes
  Tokens added_;                                   // sorted by bytes
  std::array<Token, 256> byte_tokens_;             // -1 for a byte without a token
  std::unordered_map<uint64_t, Merge> merges_;     // by left << 32 | right
};

}  // namespace omni
