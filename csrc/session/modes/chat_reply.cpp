#include "session/modes/chat_reply.h"

#include <algorithm>

namespace omni {
namespace {

// The KV cache starts with room for a reply of this length, and doubles if the reply goes on.
constexpr int kShortReplyTokens = 256;

}  // namespace

ChatReply::ChatReply(SessionState& session, const Request& request, int context)
    : session_(session),
      sequence_(session.sequence),
      request_(request),
      context_(context),
      text_(session.model, session.events, request.options.stop) {}

Task ChatReply::run(std::span<const InputToken> prompt) {
  try {
    const Task words = request_.options.read_aloud ? recite(prompt) : write(prompt);
    co_await words;
    text_.finish();
    if (!request_.speak) co_return;
    if (reason_ == EndReason::kStop) co_await trim_speech_to_answer();
    co_await session_.speech->read(spoken_, request_.params);
    if (session_.speech->was_cut()) reason_ = EndReason::kLimit;
  } catch (const Interrupted&) {
    text_.finish();
    reason_ = EndReason::kInterrupted;
  }
}

void ChatReply::begin(std::span<const InputToken> prompt, int reusable, int reply_tokens) {
  most_capacity_ = prompt.size() + reply_tokens;
  // A cache that must grow gains at least a quarter, so that a long chat is not copied every turn.
  if (const int capacity = sequence_.capacity(); most_capacity_ > capacity)
    most_capacity_ = std::max(most_capacity_, std::min(context_, capacity + capacity / 4));
  sequence_.require_memory(most_capacity_, "close other sessions, or give a smaller max_tokens");
  make_room(prompt.size() + std::min(reply_tokens, kShortReplyTokens));

  sequence_.assign(prompt, reusable, request_.options.prefix.get());
  session_.usage.input.add(prompt);
  session_.usage.cached += sequence_.fed_tokens();
}

void ChatReply::make_room(int tokens) {
  const int capacity = sequence_.capacity();
  if (tokens > capacity)
    sequence_.reserve(std::max(tokens, std::min(2 * capacity, most_capacity_)));
}

Task ChatReply::write(std::span<const InputToken> prompt) {
  const SpecialTokens& special = session_.model.special_tokens();
  const ReplyOptions& options = request_.options;
  int most = std::min<int>(options.max_tokens.value_or(kDefaultMaxTokens),
                           context_ - prompt.size() + 1);  // the last token is not fed
  if (options.force_tokens) most = std::min<size_t>(most, options.force_tokens->size());
  begin(prompt, prompt.size() - 1, most);

  DecodeStep step(
      sequence_, session_.random,
      session_.rules(request_, {stop_at_tokens(end_tokens(Mode::kChat, special)),
                                stop_at_strings(text_.stop_strings()), stop_at_length(most)}),
      session_.chosen);
  // What is spoken lies after the last <|tts_bos|> and before the last <|tts_eos|>, if there are
  // any.
  std::optional<size_t> spoken_count;
  for (;;) {
    const int room = most - 1 - session_.chosen.size();
    co_await step.next({.room = room});
    if (!step.token || step.stop_reason() == EndReason::kEnd) break;
    const Token token = *step.token;
    const bool is_spoken = text_.add(token) && request_.speak;
    text_.release();
    if (token == special.tts_eos) spoken_count = spoken_.ids.size();
    if (step.stop_reason()) break;

    make_room(sequence_.length() + 1);
    step.accept(token, is_spoken && token != special.tts_bos);
    if (is_spoken && token == special.tts_bos) {
      spoken_.ids.clear();
      step.hidden.clear();
      spoken_count.reset();
    } else if (is_spoken) {
      spoken_.ids.push_back(token);
    }
  }
  reason_ = *step.stop_reason();
  spoken_.ids.resize(spoken_count.value_or(spoken_.ids.size()));
  spoken_.hidden = std::move(step.hidden);
  spoken_.hidden.resize(spoken_.ids.size() * session_.model.decoder().stack.width());
}

// The text is in the prompt, after its last <|tts_bos|>.
Task ChatReply::recite(std::span<const InputToken> prompt) {
  size_t first = prompt.size();
  while (prompt[first - 1].key != session_.model.special_tokens().tts_bos) --first;
  begin(prompt, first, 0);
  co_await sequence_.flush({.hidden_tokens = static_cast<int>(prompt.size() - first)});
  for (const InputToken& token : prompt.subspan(first)) {
    spoken_.ids.push_back(token.key);
    text_.add(token.key);
  }
  sequence_.counts.forced += prompt.size() - first;
  spoken_.hidden = std::move(sequence_.hidden);
}

// A stop string may begin within a token. So the tokens that lie wholly in the answer stay, and the
// rest of the answer is tokenized anew and fed in place of the others, for its hidden states.
Task ChatReply::trim_speech_to_answer() {
  const Tokenizer& tokenizer = session_.model.tokenizer();
  Tokens& ids = spoken_.ids;
  std::string_view rest = text_.answer();
  size_t kept = 0;
  for (; kept < ids.size() && rest.starts_with(tokenizer.bytes(ids[kept])); ++kept)
    rest.remove_prefix(tokenizer.bytes(ids[kept]).size());
  sequence_.truncate(sequence_.length() - (ids.size() - kept));
  ids.resize(kept);
  spoken_.hidden.resize(kept * session_.model.decoder().stack.width());

  const Tokens tail = tokenizer.encode(rest);
  make_room(sequence_.length() + tail.size());
  for (const Token token : tail) sequence_.push(token);
  co_await sequence_.flush({.hidden_tokens = static_cast<int>(tail.size())});
  ids.insert(ids.end(), tail.begin(), tail.end());
  spoken_.hidden.insert(spoken_.hidden.end(), sequence_.hidden.begin(), sequence_.hidden.end());
}

}  // namespace omni
