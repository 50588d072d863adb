// Chat: every reply answers the whole history, of which the cache keeps what it can.
#include <algorithm>

#include "session/conversation.h"
#include "session/reply_text.h"
#include "session/templates.h"

namespace omni {
namespace {

constexpr int kDefaultMaxTokens = 4096;

class Chat final : public Conversation {
 public:
  explicit Chat(SessionState& shared)
      : shared_(shared),
        model_(shared.model),
        context_(shared.context),
        limit_(shared.options.context.value_or(kLongContext)) {
    if (!shared.options.fit_context) context_.reserve(limit_);
  }

  Steps prefill(const Message& message) override {
    OMNI_CHECK(!message.chunk, "chunks are for streaming; in chat, give the whole sound");
    OMNI_CHECK(!history_.empty() || message.role != Role::kAssistant,
               "the first message must be the system's or the user's");
    std::vector<Message> longer = history_;
    longer.push_back(message);
    check_fit(longer, notes_);
    history_ = std::move(longer);
    co_return;
  }

  Steps generate(const Request& request) override {
    const ReplyOptions& options = request.options;
    const std::vector<Row> rows = lay_out(history_, notes_, request);
    const int wanted = options.read_aloud ? 0 : options.max_tokens.value_or(kDefaultMaxTokens);
    const int most = std::min<int>(wanted, limit_ - rows.size() + 1);  // the last is not fed
    if (shared_.options.fit_context) context_.reserve(rows.size() + most);

    ReplyText text(model_, shared_.events);
    Group group;
    EndReason reason = EndReason::kEnd;
    try {
      if (options.read_aloud) {
        co_await recite(rows, text, group);
      } else {
        context_.assign(rows, rows.size() - 1);
        co_await write(request, most, text, group, reason);
      }
      text.finish();
      if (request.speak) {
        co_await shared_.speaker->read(group, request.settings);
        if (shared_.speaker->was_cut()) reason = EndReason::kLimit;
      }
    } catch (const Interrupted&) {
      text.finish();
      reason = EndReason::kInterrupted;
    }
    history_.push_back({Role::kAssistant, {TextPart{text.answer()}}});
    shared_.end_turn(reason);
  }

  // Nothing leaves a chat, so notes are simply the end of its system message.
  Steps remember(const std::string& note) override {
    std::vector<std::string> more = notes_;
    more.push_back(note);
    check_fit(history_, more);
    notes_ = std::move(more);
    co_return;
  }

  void fields(Archive& archive) override { archive(history_, notes_); }
  std::any snapshot() const override { return history_; }
  void restore(const std::any& snapshot) override {
    history_ = std::any_cast<std::vector<Message>>(snapshot);
  }

 private:
  void check_fit(const std::vector<Message>& messages,
                 const std::vector<std::string>& notes) const {
    lay_out(messages, notes, {{}, Settings(Mode::kChat, {}), shared_.speaks()});
  }

  std::vector<Row> lay_out(const std::vector<Message>& messages,
                           const std::vector<std::string>& notes, const Request& request) const {
    std::vector<Row> rows = chat_prompt(model_.outline(), shared_.options, messages, notes,
                                        request.options, request.speak)
                                .finish();
    OMNI_REQUIRE(std::ssize(rows) <= limit_, kContextFull, "the prompt has ", rows.size(),
                 " rows, but the context holds ", limit_,
                 "; shorten the input or ask for a larger context");
    return rows;
  }

  // The text is in the prompt, after its last <|tts_bos|>.
  Steps recite(const std::vector<Row>& rows, ReplyText& text, Group& group) {
    size_t first = rows.size();
    while (rows[first - 1].key != model_.markers().tts_bos) --first;
    context_.assign(rows, first);
    co_await context_.flush({.hidden_rows = static_cast<int>(rows.size() - first)});
    for (size_t row = first; row < rows.size(); ++row) {
      group.ids.push_back(rows[row].key);
      text.add(rows[row].key);
    }
    group.hidden = std::move(context_.hidden);
  }

  Steps write(const Request& request, int most, ReplyText& text, Group& group, EndReason& reason) {
    const Markers& markers = model_.markers();
    const std::optional<Tokens>& forced = request.options.force_tokens;
    if (forced) most = std::min<int>(most, forced->size());
    Tokens& reply = shared_.chosen;
    std::optional<size_t> spoken_count;  // before the last <|tts_eos|>

    reason = EndReason::kLimit;
    co_await context_.flush({.logits = true});
    while (std::ssize(reply) < most) {
      std::vector<float> logits = context_.logits;
      apply_chat_rules(logits, request.settings, markers, reply);
      const Token token =
          forced ? (*forced)[reply.size()] : shared_.random.draw(logits, request.settings);
      reply.push_back(token);
      if (token == markers.im_end || token == markers.end_of_text) {
        reason = EndReason::kEnd;
        break;
      }
      const bool is_spoken = text.add(token) && request.speak;
      text.release();
      if (token == markers.tts_eos) spoken_count = group.ids.size();
      if (std::ssize(reply) == most) break;

      context_.push(token);
      co_await context_.flush({.logits = true, .hidden_rows = is_spoken});
      if (is_spoken && token == markers.tts_bos) {
        group = Group();
        spoken_count.reset();
      } else if (is_spoken) {
        group.ids.push_back(token);
        group.hidden.insert(group.hidden.end(), context_.hidden.begin(), context_.hidden.end());
      }
    }
    group.ids.resize(spoken_count.value_or(group.ids.size()));
    group.hidden.resize(group.ids.size() * model_.decoder().stack.width());
  }

  SessionState& shared_;
  const Model& model_;
  Context& context_;
  int limit_;
  std::vector<Message> history_;
  std::vector<std::string> notes_;
};

}  // namespace

std::unique_ptr<Conversation> make_chat(SessionState& shared) {
  return std::make_unique<Chat>(shared);
}

}  // namespace omni
