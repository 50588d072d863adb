// The one step by which every mode writes: feed what waits, and choose the next token. A mode keeps
// its own short loop around it:
//
//   for (;;) {
//     co_await step.next();
//     ...  // use step.token
//     if (step.stop_reason()) break;
//     step.accept(*step.token, is_spoken);
//   }
#pragma once

#include "sampling/sampler.h"
#include "sampling/stop_conditions.h"
#include "session/sequence.h"

namespace omni {

class DecodeStep {
 public:
  struct Rules {
    Sampler sampler;
    std::vector<StopCondition> stop_conditions;
    std::optional<Tokens> forced;  // these take the sampler's place
  };

  // Each choice is added to `chosen`, which starts empty. `history` is what the logits processors
  // look back on: without one, the tokens that this reply has drawn.
  DecodeStep(Sequence& sequence, TextRandom& random, Rules rules, Tokens& chosen,
             Tokens* history = nullptr)
      : sequence_(sequence),
        random_(random),
        rules_(std::move(rules)),
        chosen_(chosen),
        history_(history) {}

  // Sets `token`, or unsets it if the forced tokens have run out. The choice is made after all but
  // the last `leave` waiting tokens.
  Task next(int leave = 0);
  // Why the reply should end with the latest choice, if it should. The first condition that holds
  // decides.
  std::optional<EndReason> stop_reason() const;

  // Makes a token the decoder's next input. If `keeps_hidden`, its hidden state joins `hidden`
  // during the next call of `next` or `finish`.
  void accept(Token accepted, bool keeps_hidden);
  // Feeds the last accepted token if its hidden state is owed. Otherwise that token goes on
  // waiting.
  Task finish();

  std::optional<Token> token;
  std::vector<float> hidden;  // [tokens, width]

 private:
  Task feed(bool wants_logits, int leave);

  Sequence& sequence_;
  TextRandom& random_;
  Rules rules_;
  Tokens& chosen_;
  Tokens* history_;
  Tokens own_history_;
  bool owes_hidden_ = false;
};

}  // namespace omni
