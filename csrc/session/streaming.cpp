// Streaming, or half duplex: input enters the cache as it arrives, and replies leave in chunks.
#include <algorithm>

#include "session/conversation.h"
#include "session/hearing.h"
#include "session/reply_text.h"
#include "session/templates.h"

namespace omni {
namespace {

constexpr int kDefaultHigh = 8000, kDefaultLow = 6000;
constexpr int kWindowSlack = 1024;  // what a piece and a reply may add before the window runs
constexpr int kDefaultMaxTokens = 256;
constexpr int kChunkTokens = 10;
constexpr int kHeaderRows = 16;  // at most

struct Marks {
  int high, low;
};

Marks window_marks(const SessionOptions& options) {
  const Window& window = options.window;
  const int context = options.context.value_or(kLongContext);
  if (window.high || context >= kLongContext) {
    const int high = window.high.value_or(kDefaultHigh);
    return {high, window.low.value_or(std::min(kDefaultLow, high))};
  }
  // A smaller context would be full before the usual marks, so they shrink with it.
  const int high = context / 4 * 3;
  return {high, std::min(window.low.value_or(high), high / 4 * 3)};
}

class Streaming final : public Conversation {
 public:
  explicit Streaming(SessionState& shared)
      : shared_(shared),
        model_(shared.model),
        markers_(model_.markers()),
        context_(shared.context),
        policy_(shared.options.window.policy),
        high_(window_marks(shared.options).high),
        low_(window_marks(shared.options).low),
        arena_(model_.backend(Stage::kAudio)) {
    OMNI_CHECK(policy_ != Window::kContext,
               "the context window is for duplex; use basic, off or none");
    context_.reserve(shared.options.context.value_or(
        std::max(kLongContext, policy_ == Window::kBasic ? high_ + kWindowSlack : 0)));
    state_.hearing.cache = Hearing::make_cache(model_, arena_);
  }

  Steps prefill(const Message& message) override {
    // The work is done on a copy, so that a refusal changes nothing.
    State next = state_;
    std::vector<Piece> pieces;
    const SessionOptions& options = shared_.options;
    if (next.phase == kFresh && message.role != Role::kSystem) {
      if (shared_.speaks() && options.voice.clip) {
        pieces.push_back(
            lay_out({Role::kSystem, voice_prompt(*options.voice.clip, options.system)}, next));
      } else if (options.system) {
        pieces.push_back(lay_out({Role::kSystem, {TextPart{*options.system}}}, next));
      }
    }
    pieces.push_back(lay_out(message, next));
    if (!next.early_notes.empty()) {
      const Piece notes = {Role::kSystem, note_rows(std::exchange(next.early_notes, {}))};
      pieces.insert(pieces.begin() + (pieces.front().role == Role::kSystem), notes);
    }
    int count = 0;
    for (const Piece& piece : pieces) count += piece.rows.size();
    check_room(count, pieces.back().turn_start.has_value());

    ++edition_;
    state_ = std::move(next);
    co_await run_window();
    for (const Piece& piece : pieces) co_await add(piece);
    co_await context_.flush({});
    co_await run_window();
  }

  Steps generate(const Request& request) override {
    OMNI_CHECK(state_.phase == kInUser, "a reply needs input from the user; prefill some first");
    Prompt prompt(model_.outline(), {});
    prompt.markup("<|im_end|>\n");
    prompt.reply_header(request.options.think,
                        request.speak || request.options.tts_template.value_or(true));
    const std::vector<Row> header = prompt.finish();
    const int room = context_.capacity() - context_.length() - header.size();
    OMNI_REQUIRE(room > 0, kContextFull, "the context of ", context_.capacity(),
                 " rows has no room for a reply; ask for a larger one");
    const int chunks =
        (request.options.max_tokens.value_or(kDefaultMaxTokens) - 1) / kChunkTokens + 1;

    context_.push(header);
    state_.phase = kAfterReply;
    state_.has_heard = false;
    state_.hearing = {state_.hearing.cache, MelStream()};
    const int start = context_.length();
    ReplyText text(model_, shared_.events);
    Tokens released;
    EndReason reason = EndReason::kLimit;
    try {
      co_await write(request, std::min<int64_t>(int64_t{chunks} * kChunkTokens, room), text,
                     released, reason);
      const Tokenizer& tokenizer = model_.tokenizer();
      enter(tokenizer.encode(tokenizer.decode(released), true).size());
      ++state_.round;
    } catch (const Interrupted&) {
      reason = EndReason::kInterrupted;
      context_.truncate(start + released.size());
    }
    shared_.end_turn(reason);
  }

  // A note is a further system message, just after the first.
  Steps remember(const std::string& note) override {
    std::vector<std::string> notes = state_.early_notes;
    notes.push_back(note);
    const std::vector<Row> rows = note_rows(notes);
    check_room(rows.size(), false);
    ++edition_;
    if (state_.phase == kFresh) {
      state_.early_notes = std::move(notes);
      co_return;
    }
    co_await run_window();
    if (policy_ == Window::kAutomatic) co_await drop_turns(rows.size());
    co_await context_.replace(state_.system_rows, 0, rows);
    state_.system_rows += rows.size();
    for (int& start : state_.turn_starts) start += rows.size();
  }

  void fields(Archive& archive) override {
    archive(state_.phase, state_.has_heard, state_.hearing, state_.system_rows,
            state_.pins_first_round, state_.early_notes, state_.round, state_.ledger,
            state_.turn_starts);
  }

  std::any snapshot() const override { return Snapshot{state_, context_.length(), edition_}; }

  // A reply writes only past the snapshot's rows and leaves the audio cache alone, so neither
  // needs a copy. A prefill may change both.
  void restore(const std::any& any) override {
    const auto& snapshot = std::any_cast<const Snapshot&>(any);
    OMNI_CHECK(snapshot.edition == edition_,
               "the snapshot is older than the latest prefill or note, and cannot be restored");
    state_ = snapshot.state;
    context_.truncate(snapshot.length);
  }

 private:
  enum Phase { kFresh, kAfterSystem, kInUser, kAfterReply, kAfterHistory };
  struct Entry {
    int round;
    int rows;

    void fields(Archive& archive) { archive(round, rows); }
  };
  struct State {
    Phase phase = kFresh;
    bool has_heard = false;  // in this turn
    Hearing hearing;
    int system_rows = 0;  // with the notes
    bool pins_first_round = false;
    std::vector<std::string> early_notes;  // waiting for the system message
    int round = 0;
    std::vector<Entry> ledger;     // the makers' undercount, by round
    std::vector<int> turn_starts;  // the true boundaries
  };
  struct Snapshot {
    State state;
    int length;
    int64_t edition;
  };
  struct Piece {
    Role role;
    std::vector<Row> rows;
    std::optional<int> turn_start;  // among `rows`
  };

  std::vector<Row> note_rows(const std::vector<std::string>& notes) const {
    Prompt prompt(model_.outline(), {});
    for (const std::string& note : notes) {
      prompt.markup("<|im_start|>system\n");
      prompt.text({note});
      prompt.markup("<|im_end|>\n");
    }
    return prompt.finish();
  }

  std::vector<Row> hear(const AudioPart& audio, const Message& message, State& state) const {
    model_.audio();
    std::vector<float> samples = *audio.samples;
    const bool is_live = message.chunk && message.role == Role::kUser;
    OMNI_REQUIRE(
        !is_live || samples.size() == kInputRate || (message.last && samples.size() < kInputRate),
        kMedia, "a chunk has ", samples.size(), " samples; give ", kInputRate,
        ", or fewer with last=True");
    if (message.role == Role::kUser && !std::exchange(state.has_heard, true))
      Hearing::pad_first(samples);
    if (is_live) return state.hearing.push(samples);
    return clip_rows(std::vector<Part>{AudioPart(std::move(samples))}, {.chunk_mask = false});
  }

  Piece lay_out(const Message& message, State& state) const {
    const Phase phase = state.phase;
    Piece piece = {message.role};
    Prompt prompt(model_.outline(), {.max_slices = shared_.options.max_slices.value_or(1)});
    if (message.role == Role::kSystem) {
      OMNI_CHECK(phase == kFresh,
                 "a system message must come first; reset the session to change it");
      prompt.markup("<|im_start|>system\n");
    } else if (message.role == Role::kAssistant) {
      OMNI_CHECK(phase == kInUser, "an assistant's message must follow the user's");
      prompt.markup("<|im_end|>\n<|im_start|>assistant\n");
    } else if (phase != kInUser) {
      if (phase == kAfterReply) prompt.markup("<|tts_eos|><|im_end|>\n");
      piece.rows = prompt.finish();
      piece.turn_start = piece.rows.size();
      prompt.markup("<|im_start|>user\n");
    }
    for (const Part& part : message.parts) {
      if (const auto* text = std::get_if<TextPart>(&part)) prompt.text(*text);
      if (const auto* image = std::get_if<ImagePart>(&part)) prompt.image(*image);
      if (const auto* image = std::get_if<EncodedPart>(&part)) prompt.encoded(*image);
      if (const auto* audio = std::get_if<AudioPart>(&part))
        prompt.audio(hear(*audio, message, state));
    }
    if (message.role != Role::kUser) {
      prompt.markup("<|im_end|>\n");
      state.has_heard = false;
    }
    if (message.role != Role::kUser || phase == kFresh) state.hearing.cached_rows = 0;
    state.phase = message.role == Role::kUser     ? kInUser
                  : message.role == Role::kSystem ? kAfterSystem
                                                  : kAfterHistory;
    const std::vector<Row> rest = prompt.finish();
    piece.rows.insert(piece.rows.end(), rest.begin(), rest.end());
    return piece;
  }

  void check_room(int count, bool starts_turn) const {
    int kept = context_.length();
    if (policy_ == Window::kAutomatic && !state_.turn_starts.empty()) {
      kept -= (starts_turn ? kept - kHeaderRows : state_.turn_starts.back()) -
              state_.turn_starts.front();
    } else if (policy_ == Window::kBasic && kept > high_) {
      for (const Entry& entry : evictions()) kept -= entry.rows;
    }
    OMNI_REQUIRE(kept + count + kHeaderRows < context_.capacity(), kContextFull, "the input has ",
                 count, " rows, and ", std::max(0, context_.capacity() - kept - kHeaderRows),
                 " of ", context_.capacity(),
                 " can be had; shorten it or ask for a larger context");
  }

  Steps add(const Piece& piece) {
    std::span<const Row> rows = piece.rows;
    if (piece.turn_start) {
      context_.push(rows.first(*piece.turn_start));
      rows = rows.subspan(*piece.turn_start);
      state_.turn_starts.push_back(context_.length());
    }
    if (policy_ == Window::kAutomatic) co_await drop_turns(rows.size());
    context_.push(rows);
    enter(piece.rows.size());
    if (piece.role == Role::kSystem) {
      state_.system_rows += piece.rows.size();
      state_.pins_first_round = true;
    }
    if (piece.role == Role::kAssistant) ++state_.round;
  }

  // Drops whole turns, early enough for `rows` and a reply to fit.
  Steps drop_turns(int rows) {
    const int capacity = context_.capacity();
    const int excess = context_.length() + rows + kHeaderRows +
                       std::min(kDefaultMaxTokens + kChunkTokens, capacity / 4) - capacity;
    std::vector<int>& starts = state_.turn_starts;
    if (excess <= 0 || starts.size() < 2) co_return;
    const int first = starts.front();
    const auto kept =
        std::lower_bound(starts.begin(), starts.end() - 1, first + std::max(excess, capacity / 8));
    const int count = *kept - first;
    starts.erase(starts.begin(), kept);
    for (int& start : starts) start -= count;
    co_await context_.replace(first, count);
  }

  void enter(int rows) {
    if (policy_ != Window::kBasic) return;
    if (state_.ledger.empty() || state_.ledger.back().round != state_.round)
      state_.ledger.push_back({state_.round, 0});
    state_.ledger.back().rows += rows;
  }

  // The rounds that the makers' window strikes out, oldest first.
  std::vector<Entry> evictions() const {
    std::vector<Entry> chosen;
    int length = context_.length();
    for (const Entry& entry : state_.ledger) {
      const bool is_pinned = entry.round == 0 && state_.pins_first_round;
      if (length <= low_ || is_pinned || entry.rows > length - state_.system_rows) continue;
      chosen.push_back(entry);
      length -= entry.rows;
    }
    return chosen;
  }

  Steps run_window() {
    if (policy_ != Window::kBasic || context_.length() <= high_) co_return;
    int count = 0;
    for (const Entry& evicted : evictions()) {
      count += evicted.rows;
      std::erase_if(state_.ledger,
                    [&](const Entry& entry) { return entry.round == evicted.round; });
    }
    if (count > 0) co_await context_.replace(state_.system_rows, count);
  }

  // A chunk is released once the token after it is known, since that may end the text.
  Steps write(const Request& request, int most, ReplyText& text, Tokens& released,
              EndReason& reason) {
    const std::optional<Tokens>& forced = request.options.force_tokens;
    Tokens& reply = shared_.chosen;
    std::vector<float> hidden;  // of the tokens not yet released
    bool has_spoken = false;
    co_await context_.flush({.logits = true});
    for (bool stops = false; !stops;) {
      const size_t fed = reply.size();
      const bool has_next = !forced || fed < forced->size();
      if (has_next) {
        std::vector<float> logits = context_.logits;
        apply_streaming_rules(logits, request.settings, markers_, reply, request.speak);
        reply.push_back(forced ? (*forced)[fed] : shared_.random.draw(logits, request.settings));
      }
      const bool finished =
          has_next && (reply.back() == markers_.tts_eos || reply.back() == markers_.im_end ||
                       reply.back() == markers_.end_of_sequence);
      stops = finished || !has_next || std::ssize(reply) > most;
      if (finished) reason = EndReason::kEnd;

      if (stops || fed - released.size() == kChunkTokens) {
        Group group;
        const size_t width = model_.decoder().stack.width();
        for (auto row = hidden.begin(); released.size() < fed; row += width) {
          if (!text.add(released.emplace_back(reply[released.size()]))) continue;
          group.ids.push_back(released.back());
          group.hidden.insert(group.hidden.end(), row, row + width);
        }
        hidden.clear();
        stops ? text.finish(true) : text.release(true);
        has_spoken |= !group.ids.empty();
        if (request.speak && (!group.ids.empty() || (finished && has_spoken))) {
          co_await shared_.speaker->stream(group, finished, request.settings);
        }
      }
      if (stops) break;
      context_.push(reply.back());
      co_await context_.flush({.logits = true, .hidden_rows = 1});
      hidden.insert(hidden.end(), context_.hidden.begin(), context_.hidden.end());
    }
    if (!request.speak) co_return;
    co_await shared_.speaker->finish();
    if (shared_.speaker->was_cut()) reason = EndReason::kLimit;
  }

  SessionState& shared_;
  const Model& model_;
  const Markers& markers_;
  Context& context_;
  const Window::Policy policy_;
  const int high_, low_;
  Arena arena_;
  State state_;
  int64_t edition_ = 0;  // counts prefills and notes
};

}  // namespace

std::unique_ptr<Conversation> make_streaming(SessionState& shared) {
  return std::make_unique<Streaming>(shared);
}

}  // namespace omni
