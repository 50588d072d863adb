// Drafts text by finding its latest tokens earlier in the context, and copying what followed there.
#pragma once

#include <span>

#include "text/tokenizer.h"

namespace omni {

// It sees plain text alone, so a match may run across the sound and the control tokens that lie
// between the seconds of a call. It lasts for one reply, and so has nothing to save or restore.
class PromptLookup {
 public:
  // `keys` has InputToken::key of each token of the context.
  PromptLookup(const Tokenizer& tokenizer, std::span<const int64_t> keys);

  // Follows the reply, and learns how far matches can be trusted in it.
  void add(Token token);
  // Appends at most `most` tokens to `draft`, for as long as each is likely enough to repay its
  // arithmetic. Returns how many of them are nearly sure.
  int extend(Tokens& draft, int most) const;

 private:
  // The text's last `length` tokens are also those before `end`.
  struct Match {
    int length = 0;
    size_t end = 0;
  };

  // The longest, and of those the latest.
  Match find_match() const;
  // That a match of this length foretells the next token.
  double chance(int length) const;

  const Tokenizer& tokenizer_;
  Tokens text_;
  Match match_;
  // How often recent matches were right and wrong, each weighed by how surprising that was.
  double right_ = 0, wrong_ = 0;
};

}  // namespace omni
