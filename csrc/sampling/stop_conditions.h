// The rules that end a reply.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>

#include "prompt/stop_strings.h"
#include "text/tokenizer.h"

namespace omni {

enum class EndReason { kEnd, kLimit, kInterrupted, kStop };

// Sees the tokens that a reply has chosen so far, of which there is at least one.
using StopCondition = std::function<std::optional<EndReason>(std::span<const Token> reply)>;

inline StopCondition stop_at_tokens(Tokens ends) {
  return [ends = std::move(ends)](std::span<const Token> reply) {
    return std::ranges::count(ends, reply.back()) ? std::optional(EndReason::kEnd) : std::nullopt;
  };
}

inline StopCondition stop_at_length(int64_t count) {
  return [=](std::span<const Token> reply) {
    return std::ssize(reply) >= count ? std::optional(EndReason::kLimit) : std::nullopt;
  };
}

// `strings` is given the reply's text by whoever makes it, and must outlive the condition.
inline StopCondition stop_at_strings(const StopStrings& strings) {
  return [&strings](std::span<const Token>) {
    return strings.has_matched() ? std::optional(EndReason::kStop) : std::nullopt;
  };
}

}  // namespace omni
