#include "session/decode_step.h"

namespace omni {

Task DecodeStep::next(int leave) {
  co_await feed(true, leave);
  token.reset();
  if (!rules_.forced) {
    token = rules_.sampler.sample(sequence_.logits, history_ ? *history_ : own_history_, random_);
  } else if (chosen_.size() < rules_.forced->size()) {
    token = (*rules_.forced)[chosen_.size()];
  }
  if (token) chosen_.push_back(*token);
}

std::optional<EndReason> DecodeStep::stop_reason() const {
  if (!token) return EndReason::kLimit;
  for (const StopCondition& condition : rules_.stop_conditions) {
    if (const std::optional<EndReason> reason = condition(chosen_)) return reason;
  }
  return std::nullopt;
}

void DecodeStep::accept(Token accepted, bool keeps_hidden) {
  sequence_.push(accepted);
  owes_hidden_ = keeps_hidden;
}

Task DecodeStep::finish() {
  if (owes_hidden_) co_await feed(false, 0);
}

Task DecodeStep::feed(bool wants_logits, int leave) {
  const int hidden_tokens = std::exchange(owes_hidden_, false);
  co_await sequence_.flush({wants_logits, hidden_tokens, leave});
  hidden.insert(hidden.end(), sequence_.hidden.begin(), sequence_.hidden.end());
}

}  // namespace omni
