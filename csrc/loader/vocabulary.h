// The tokenizer that a decoder's file holds.
#pragma once

#include <algorithm>

#include "gguf/file.h"
#include "text/tokenizer.h"

namespace omni {

// Converters write "default", or nothing, for a tokenizer that they do not recognize, and people
// make names up. A Qwen3 decoder with no name, or with MiniCPM-o's tokens and a name that stands
// for no rule, splits text as Qwen does.
inline std::string_view splitter_name(const GgufFile& file,
                                      const std::vector<std::string_view>& tokens) {
  const std::string_view name = file.text("tokenizer.ggml.pre").value_or("default");
  if (names_a_splitter(name) || file.text("general.architecture") != "qwen3") return name;
  const bool is_unnamed = name.empty() || name == "default";
  return is_unnamed || std::ranges::count(tokens, "<|listen|>") > 0 ? "qwen2" : name;
}

inline Tokenizer read_tokenizer(const GgufFile& file) {
  const auto tokens = file.texts("tokenizer.ggml.tokens");
  const auto types = file.integers("tokenizer.ggml.token_type");
  const auto merges = file.texts("tokenizer.ggml.merges");
  if (!tokens || !types || !merges) file.reject("it has no BPE tokenizer, so it is not a decoder");
  try {
    return Tokenizer({*tokens, *types, *merges, splitter_name(file, *tokens)});
  } catch (const Error& error) {
    fail(Fault::kModel, file.path(), ": ", error.what());
  }
}

}  // namespace omni
