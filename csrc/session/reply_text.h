// A reply's tokens as Text and Reasoning events: whole characters, with the thinking apart.
#pragma once

#include <deque>

#include "loader/model.h"
#include "session/events.h"
#include "text/utf8.h"

namespace omni {

class ReplyText {
 public:
  ReplyText(const Model& model, std::deque<Event>& events, std::span<const std::string> stop = {})
      : tokenizer_(model.tokenizer()),
        special_(model.special_tokens()),
        events_(events),
        stop_strings_(stop) {}

  // Returns whether the token belongs to the answer, and so may be spoken.
  bool add(Token token);
  // Makes an event of what is ready. With `always`, even if that is no text.
  void release(bool always = false);
  void finish(bool always = false);

  const std::string& answer() const { return answer_; }
  // They apply to the answer, and not to the thinking.
  const StopStrings& stop_strings() const { return stop_strings_; }

 private:
  enum Phase { kStart, kThinking, kAnswering };

  void append(std::string_view bytes);
  void add_characters(const std::string& characters);
  void emit(size_t length);

  const Tokenizer& tokenizer_;
  const SpecialTokens& special_;
  std::deque<Event>& events_;
  StopStrings stop_strings_;
  Phase phase_ = kStart;
  bool skips_newlines_ = false;
  bool holds_tts_eos_ = false;  // it is left out if nothing follows
  Utf8Stream characters_;
  std::string text_, answer_;
  Tokens tokens_;
};

}  // namespace omni
