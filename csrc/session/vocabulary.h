// The tokenizer that a decoder's file holds.
#pragma once

#include "gguf/file.h"
#include "text/tokenizer.h"

namespace omni {

inline Tokenizer read_tokenizer(const GgufFile& file) {
  const auto tokens = file.texts("tokenizer.ggml.tokens");
  const auto types = file.integers("tokenizer.ggml.token_type");
  const auto merges = file.texts("tokenizer.ggml.merges");
  if (!tokens || !types || !merges) file.reject("it has no BPE tokenizer, so it is not a decoder");
  try {
    return Tokenizer({*tokens, *types, *merges, file.text("tokenizer.ggml.pre").value_or("")});
  } catch (const Error& error) {
    fail(Fault::kModel, file.path(), ": ", error.what());
  }
}

}  // namespace omni
