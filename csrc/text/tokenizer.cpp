#include "text/tokenizer.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <queue>

#include "base/error.h"
#include "text/utf8.h"

namespace omni {
namespace {

constexpr Token kNoToken = -1;
// Bounds the work of looking for an added token at each position of a text.
constexpr size_t kMaxAddedBytes = 256;
constexpr size_t kMaxCount = std::numeric_limits<int32_t>::max();

// GPT-2 spells a printable byte as the code point of that number, and the other 68 as U+0100
// onwards. This is the byte of each code point, or -1.
constexpr auto kAlphabetBytes = [] {
  std::array<int16_t, 256 + 68> bytes{};
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    bytes[byte] = -1;
    bytes[printable ? byte : next++] = static_cast<int16_t>(byte);
  }
  return bytes;
}();

std::optional<std::string> from_alphabet(std::string_view spelling) {
  std::string bytes;
  for (char32_t code : to_code_points(spelling)) {
    if (code >= kAlphabetBytes.size() || kAlphabetBytes[code] < 0) return std::nullopt;
    bytes.push_back(static_cast<char>(kAlphabetBytes[code]));
  }
  return bytes;
}

uint64_t pair_key(Token left, Token right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

template <typename... Parts>
void require_sound(bool condition, const Parts&... parts) {
  OMNI_REQUIRE(condition, kModel, "the tokenizer is damaged: ", parts...,
               "; download or convert the model again");
}

}  // namespace

Tokenizer::Tokenizer(const Vocabulary& vocabulary) : splitter_(find_splitter(vocabulary.splitter)) {
  read_tokens(vocabulary);
  read_merges(vocabulary);
}

void Tokenizer::read_tokens(const Vocabulary& vocabulary) {
  const size_t count = vocabulary.tokens.size();
  require_sound(count > 0 && count <= kMaxCount && count == vocabulary.types.size(), "it has ",
                count, " tokens and ", vocabulary.types.size(), " token types");
  bytes_.resize(count);
  types_.resize(count);
  normal_.reserve(count);
  for (Token token = 0; token < size(); ++token) {
    const std::string_view spelling = vocabulary.tokens[token];
    const int32_t type = vocabulary.types[token];
    require_sound(type >= kNormal && type <= kUnused, "token ", token, " has type ", type);
    types_[token] = static_cast<Type>(type);
    if (type == kUnused) continue;
    require_sound(!spelling.empty(), "token ", token, " is empty");
    if (type == kNormal) {
      auto bytes = from_alphabet(spelling);
      require_sound(bytes.has_value(), "token ", token, " is not in the byte alphabet");
      bytes_[token] = std::move(*bytes);
      normal_.emplace(bytes_[token], token);
    } else {
      require_sound(spelling.size() <= kMaxAddedBytes && is_valid_utf8(spelling), "added token ",
                    token, " is not UTF-8 of at most ", kMaxAddedBytes, " bytes");
      bytes_[token] = spelling;
      added_.push_back(token);
    }
  }
  std::stable_sort(added_.begin(), added_.end(),
                   [this](Token left, Token right) { return bytes_[left] < bytes_[right]; });
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = normal_.find(std::string(1, static_cast<char>(byte)));
    byte_tokens_[byte] = found == normal_.end() ? kNoToken : found->second;
  }
}

void Tokenizer::read_merges(const Vocabulary& vocabulary) {
  const size_t count = vocabulary.merges.size();
  require_sound(count <= kMaxCount, "it has ", count, " merges");
  merges_.reserve(count);
  for (int32_t rank = 0; rank < static_cast<int32_t>(count); ++rank) {
    const std::string_view merge = vocabulary.merges[rank];
    const size_t space = std::min(merge.find(' '), merge.size());
    const auto left = from_alphabet(merge.substr(0, space));
    const auto right = from_alphabet(merge.substr(std::min(space + 1, merge.size())));
    require_sound(left && right && !left->empty() && !right->empty(), "merge ", rank,
                  " is not two tokens with a space between");

    const auto normal_token = [&](const std::string& bytes) {
      if (const auto found = normal_.find(bytes); found != normal_.end()) return found->second;
      require_sound(find(bytes).has_value(), "merge ", rank, " needs a token that is missing");
      return kNoToken;
    };
    const Token tokens[] = {normal_token(*left), normal_token(*right),
                            normal_token(*left + *right)};
    // An added token may sit in the base vocabulary, but ordinary text must never merge into it.
    if (std::ranges::count(tokens, kNoToken) > 0) continue;
    merges_[pair_key(tokens[0], tokens[1])] = {rank, tokens[2]};
  }
}

Tokens Tokenizer::encode(std::string_view text, bool special) const {
  Tokens tokens;
  size_t start = 0;
  for (size_t at = 0; special && at < text.size();) {
    if (const auto added = match_added(text.substr(at))) {
      encode_ordinary(text.substr(start, at - start), tokens);
      tokens.push_back(*added);
      start = at += bytes_[*added].size();
    } else {
      ++at;
    }
  }
  encode_ordinary(text.substr(start), tokens);
  return tokens;
}

std::optional<Token> Tokenizer::match_added(std::string_view text) const {
  std::optional<Token> longest;
  // The tokens that start with the first `length` bytes of the text, shortest first.
  std::span<const Token> candidates = added_;
  for (size_t length = 0; length < text.size() && !candidates.empty(); ++length) {
    const auto next_byte = [&](Token token) {
      return length < bytes_[token].size() ? static_cast<uint8_t>(bytes_[token][length]) : -1;
    };
    const int wanted = static_cast<uint8_t>(text[length]);
    const auto range = std::ranges::equal_range(candidates, wanted, {}, next_byte);
    candidates = {range.begin(), range.end()};
    if (!candidates.empty() && bytes_[candidates[0]].size() == length + 1) longest = candidates[0];
  }
  return longest;
}

void Tokenizer::encode_ordinary(std::string_view text, Tokens& out) const {
  for (const std::string& piece : split_text(text, splitter_)) encode_piece(piece, out);
}

// A linked list of symbols and a heap of their pairs, so that a long piece takes n log n.
void Tokenizer::encode_piece(std::string_view piece, Tokens& out) const {
  struct Symbol {
    Token token;  // kNoToken once merged into its left neighbour
    size_t previous, next;
  };
  // An empty symbol stands at each end. As in Hugging Face's BPE, a byte without a token vanishes.
  std::vector<Symbol> symbols;
  symbols.reserve(piece.size() + 2);
  symbols.push_back({kNoToken, 0, 1});
  for (uint8_t byte : piece) {
    if (byte_tokens_[byte] == kNoToken) continue;
    symbols.push_back({byte_tokens_[byte], symbols.size() - 1, symbols.size() + 1});
  }
  symbols.push_back({kNoToken, symbols.size() - 1, symbols.size()});

  const auto merge_at = [&](size_t left) -> const Merge* {
    const Symbol& symbol = symbols[left];
    const auto found = merges_.find(pair_key(symbol.token, symbols[symbol.next].token));
    return found == merges_.end() ? nullptr : &found->second;
  };
  using Candidate = std::pair<int32_t, size_t>;  // rank, left symbol
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](size_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };

  for (size_t left = 1; left + 2 < symbols.size(); ++left) offer(left);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (!merge || merge->rank != rank) continue;  // one of the pair has changed since
    Symbol& right = symbols[symbols[left].next];
    right.token = kNoToken;
    symbols[left].token = merge->result;
    symbols[left].next = right.next;
    symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  for (const Symbol& symbol : symbols) {
    if (symbol.token != kNoToken) out.push_back(symbol.token);
  }
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special) const {
  Utf8Stream stream;
  std::string text;
  for (Token token : tokens) {
    if (!skip_special || !is_special(token)) text += stream.push(bytes(token));
  }
  return text + stream.finish();
}

std::string_view Tokenizer::bytes(Token token) const {
  return type(token) == kUnused ? std::string_view() : bytes_[token];
}

std::optional<Token> Tokenizer::find(std::string_view spelling) const {
  const auto added = match_added(spelling);
  if (added && bytes_[*added] == spelling) return added;
  const auto normal = normal_.find(std::string(spelling));
  return normal == normal_.end() ? std::nullopt : std::optional(normal->second);
}

Tokenizer::Type Tokenizer::type(Token token) const {
  return token >= 0 && token < size() ? types_[token] : kUnused;
}

bool Tokenizer::is_added(Token token) const {
  return is_special(token) || type(token) == kUserDefined;
}

bool Tokenizer::is_special(Token token) const {
  return type(token) == kControl || type(token) == kUnknown;
}

int Tokenizer::size() const { return static_cast<int>(bytes_.size()); }

}  // namespace omni
