#include "session/reply_text.h"

#include <utility>

namespace omni {

bool ReplyText::add(Token token) {
  if (phase_ == kStart && token == special_.think) {
    tokens_.push_back(token);
    phase_ = kThinking;
    skips_newlines_ = true;
    return false;
  }
  if (phase_ == kThinking && token == special_.think_end) {
    tokens_.push_back(token);
    finish();
    phase_ = kAnswering;
    skips_newlines_ = true;
    return false;
  }
  if (phase_ == kStart) phase_ = kAnswering;
  tokens_.push_back(token);
  if (holds_tts_eos_) append(tokenizer_.bytes(special_.tts_eos));
  holds_tts_eos_ = token == special_.tts_eos;
  if (!holds_tts_eos_) append(tokenizer_.bytes(token));
  return phase_ == kAnswering && (!skips_newlines_ || holds_tts_eos_);
}

void ReplyText::append(std::string_view bytes) {
  while (skips_newlines_ && bytes.starts_with('\n')) bytes.remove_prefix(1);
  if (!bytes.empty()) skips_newlines_ = false;
  add_characters(characters_.push(bytes));
}

void ReplyText::add_characters(const std::string& characters) {
  text_ += phase_ == kThinking ? characters : stop_strings_.push(characters);
}

void ReplyText::emit(size_t length) {
  const bool thinking = phase_ == kThinking;
  if (!thinking) answer_.append(text_, 0, length);
  events_.push_back({thinking ? Event::kReasoning : Event::kText, text_.substr(0, length),
                     std::exchange(tokens_, {})});
  text_.erase(0, length);
}

void ReplyText::release(bool always) {
  // The reference cannot tell an invalid byte from an unfinished character, and holds both back.
  constexpr std::string_view kReplacement = "\uFFFD";
  std::string_view ready = text_;
  while (ready.ends_with(kReplacement)) ready.remove_suffix(kReplacement.size());
  if (always || !ready.empty()) emit(ready.size());
}

void ReplyText::finish(bool always) {
  holds_tts_eos_ = false;
  add_characters(characters_.finish());
  text_ += stop_strings_.finish();
  if (always || !text_.empty() || !tokens_.empty()) emit(text_.size());
}

}  // namespace omni
