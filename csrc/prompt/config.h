// What the layout of a prompt needs to know of a model. A plan has this much without any weights.
#pragma once

#include "media/image.h"
#include "prompt/special_tokens.h"

namespace omni {

// Throws unless the part is there. `special` is null without a decoder.
inline void require_part(bool is_there, const char* name, const SpecialTokens* special) {
  if (is_there) return;
  OMNI_CHECK(!special || special->is_omni(), "this is a text-only model, which has no ", name,
             "; use MiniCPM-o 4.5 for that");
  OMNI_CHECK(!special || !special->missing_parts.contains(name), "this model has no ", name,
             ", since ", special->missing_parts.at(name));
  fail(Fault::kUsage, "the model was loaded without its ", name, "; load it with ", name, "=True");
}

struct Sight {
  SliceRule rule;
  int rows_per_view;
  bool image_ids;
};

struct PromptConfig {
  const Tokenizer& tokenizer;
  const SpecialTokens& special;
  std::optional<Sight> sight;
  bool hears;
  int width = 0;  // of an embedding, which only encoded media must match

  const Sight& require_sight() const {
    require_part(sight.has_value(), "vision", &special);
    return *sight;
  }
  void require_hearing() const { require_part(hears, "audio", &special); }
};

}  // namespace omni
