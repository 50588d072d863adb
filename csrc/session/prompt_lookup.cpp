#include "session/prompt_lookup.h"

#include <algorithm>

namespace omni {
namespace {

// On a CPU with AVX2, a drafted token costs about 0.3 of the time that it would save, and about 0.8
// in a batch, whose tokens are cheap already. Other devices pay less.
constexpr double kLikely = 0.5, kNearlySure = 0.8;
constexpr int kLongestDraft = 7;
constexpr int kLongestMatch = 12;  // a longer one counts as this long
// What is left of a match's record after each later one.
constexpr double kMemory = 0.9;

// The odds that a match foretells the next token, before anything is known of the reply. They fit
// the replies of SmolLM2-360M-Instruct to a mix of prompts, and err on the low side from 3 up.
double usual_odds(int length) { return std::min(length, kLongestMatch) / 3.0; }

}  // namespace

PromptLookup::PromptLookup(const Tokenizer& tokenizer, std::span<const int64_t> keys)
    : tokenizer_(tokenizer) {
  text_.reserve(keys.size());
  for (const int64_t key : keys) {
    if (key >= 0 && !tokenizer.is_added(key)) text_.push_back(key);
  }
  match_ = find_match();
}

void PromptLookup::add(Token token) {
  if (tokenizer_.is_added(token)) return;
  // Every match is scored, drafted or not, so learning costs no pass anything.
  if (match_.length > 0) {
    const double odds = usual_odds(match_.length);
    const bool is_right = text_[match_.end] == token;
    right_ = kMemory * right_ + (is_right ? 1 / (1 + odds) : 0);
    wrong_ = kMemory * wrong_ + (is_right ? 0 : odds / (1 + odds));
  }
  text_.push_back(token);
  match_ = find_match();
}

int PromptLookup::extend(Tokens& draft, int most) const {
  // A copy that reaches the text's end goes on with what it has copied.
  const size_t period = text_.size() - match_.end;
  double all_right = 1;  // the chance of that, so far
  int sure_count = 0;
  for (int index = 0; index < std::min(most, kLongestDraft); ++index) {
    all_right *= chance(match_.length + index);
    if (all_right < kLikely) break;
    draft.push_back(text_[match_.end + index % period]);
    sure_count += all_right >= kNearlySure;
  }
  return sure_count;
}

PromptLookup::Match PromptLookup::find_match() const {
  Match best;
  const int64_t size = text_.size();
  for (int64_t end = size - 1; end > 0 && best.length < kLongestMatch; --end) {
    const int most = std::min<int64_t>(end, kLongestMatch);
    int length = 0;
    while (length < most && text_[end - 1 - length] == text_[size - 1 - length]) ++length;
    if (length > best.length) best = {length, static_cast<size_t>(end)};
  }
  return best;
}

double PromptLookup::chance(int length) const {
  const double odds = usual_odds(length) * (1 + right_) / (1 + wrong_);
  return odds / (1 + odds);
}

}  // namespace omni
