#include "session/transcript.h"

#include "text/utf8.h"

namespace omni {

double Transcript::now() const {
  if (counts_units_) return replies_;
  return earlier_seconds_ + std::chrono::duration<double>(Clock::now() - opened_).count();
}

void Transcript::add(const Message& message) {
  std::string text;
  for (const Part& part : message.parts) {
    const auto* words = std::get_if<TextPart>(&part);
    if (!words) continue;
    Utf8Stream valid;
    if (!text.empty()) text += '\n';
    text += valid.push(words->text);
    text += valid.finish();
  }
  const double time = now();
  if (!text.empty()) utterances_.push_back({message.role, std::move(text), time, time});
}

void Transcript::add(const Event& event) {
  if (event.kind == Event::kTurnEnd || event.kind == Event::kListen) open_turn_.reset();
  if (!open_turn_ && event.kind == Event::kText && !event.text.empty()) {
    open_turn_ = utterances_.size();
    utterances_.push_back({Role::kAssistant, "", now() - counts_units_, 0});
  }
  if (!open_turn_) return;
  utterances_[*open_turn_].text += event.text;
  utterances_[*open_turn_].end = now();
}

void Transcript::fields(Archive& archive) {
  earlier_seconds_ = now();
  opened_ = Clock::now();
  archive(replies_, earlier_seconds_, utterances_, open_turn_);
}

}  // namespace omni
