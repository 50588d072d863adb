#include "session/speech_pipeline.h"

#include <algorithm>

#include "executor/decode.h"
#include "loader/memory_plan.h"

namespace omni {
namespace {

constexpr int kChatDraws = 2048;
constexpr int kChatBarredDraws = 50;
constexpr int kStreamingTokens = 500;
constexpr int kUnitTokens = 25;
// Speech trails the text, so a turn's last unit may owe more than a second. The TTS decoder has
// learnt to draw its end token after each whole second, whatever is left, so that token counts only
// away from those points. vLLM-Omni found these numbers on the official weights.
constexpr int kLastUnitSeconds = 4;
constexpr int kBarredAfterSecond = 5;
// A passage is about a minute of speech, well inside the 82 s that a chat segment's draws allow.
constexpr size_t kPassageTokens = 200;
constexpr float kPassageSeconds = 60;

// At a slow pace: 12 letters, 4 Chinese characters or 2 digits a second.
float spoken_seconds(std::string_view bytes) {
  float seconds = 0;
  for (const char byte : bytes) seconds += byte >= '0' && byte <= '9' ? 0.5f : 0.08f;
  return seconds;
}

}  // namespace

SpeechPipeline::SpeechPipeline(Runtime& runtime, std::shared_ptr<const Flow::PreparedVoice> voice,
                               uint32_t seed, std::deque<Event>& events)
    : model_(runtime.model()),
      voice_(std::move(voice)),
      seed_(seed),
      events_(events),
      tts_arena_(model_.backend(Stage::kTts)),
      flow_arena_(model_.backend(Stage::kFlow)) {
  constexpr std::string_view kCure =
      "close other sessions, ask for a smaller context, or do without speech";
  const SpeechBytes bytes = speech_bytes(model_, voice_->prompt_tokens, voice_->steps());
  const bool together = &model_.backend(Stage::kTts) == &model_.backend(Stage::kFlow);
  runtime.require_memory(Stage::kTts, bytes.tts + together * bytes.flow, "speaking", kCure);
  if (!together) runtime.require_memory(Stage::kFlow, bytes.flow, "speaking", kCure);
  tts_ = model_.tts().make_state(tts_arena_);
  tts_arena_.expect_sparse_use();
  flow_ = model_.flow().make_state(flow_arena_, voice_->prompt_tokens, voice_->steps());
}

void SpeechPipeline::abandon() {
  turn_ = {};
  tts_.progress = {};
  samples_.clear();
}

void SpeechPipeline::fields(Archive& archive) {
  auto& [low, high] = flow_.encoder.stacks;
  archive(turn_.segments, turn_.buffer, turn_.unreported, turn_.windows, turn_.vocoder,
          turn_.latest, tts_.progress);
  archive.cache(Stage::kTts, tts_.cache, tts_.progress.length);
  if (turn_.windows == 0) return;
  archive(low.length, high.length, flow_.order);
  for (const Conformer::StackState* stack : {&low, &high}) {
    archive.cache(Stage::kFlow, stack->cache, stack->length);
    archive.tensor(Stage::kFlow, stack->tail);
  }
  for (const nn::KvCache& cache : flow_.estimator.caches)
    archive.cache(Stage::kFlow, cache, flow_.order.size());
  archive.tensor(Stage::kFlow, flow_.estimator.tails);
}

bool SpeechPipeline::ends_sentence(Token token) const {
  const std::string_view bytes = model_.tokenizer().bytes(token);
  return std::ranges::any_of(std::array{".", "!", "?", "\n", "。", "！", "？"},
                             [&](const char* mark) { return bytes.ends_with(mark); });
}

void SpeechPipeline::begin_segment(const Group& group, int most_tokens, int silences) {
  if (turn_.segments == 0) {
    turn_.buffer.assign(silences, Flow::kSilence);
    was_cut_ = false;
  }
  // A long turn starts the cache afresh: between sentences if it can, and otherwise when it must.
  SpeechDecoder::Progress& progress = tts_.progress;
  const int capacity = model_.tts().capacity();
  const int end = progress.length + group.ids.size() + 3 + most_tokens;
  const Tokens& before = turn_.latest.group.ids;
  if (end > capacity ||
      (end > capacity / 8 * 7 && !before.empty() && ends_sentence(before.back()))) {
    progress = {.draws = progress.draws};
    turn_.first_block_tokens = turn_.latest_start = 0;
  }
}

Task SpeechPipeline::run_segment(const Group& group, bool text_eos, Segment segment,
                                 const SamplingParams& params) {
  SpeechDraws& draws = tts_.progress.draws;
  draws.random = RandomStream::named("tts.sample", seed_);
  draws.temperature = params.speech_temperature;
  draws.filtered = segment.filtered;
  draws.ended = false;
  if (!segment.keeps_history) draws.history_length = 0;
  ++turn_.segments;
  turn_.latest = {group, text_eos};
  turn_.latest_start = tts_.progress.length;

  FeedSpeech feed(tts_, turn_.latest);
  co_await feed;
  co_await draw_tokens(segment, params);
}

Task SpeechPipeline::draw_tokens(Segment segment, const SamplingParams& params) {
  SpeechDraws& draws = tts_.progress.draws;
  draws.end_barred_until = draws.draw + segment.end_barred_draws;
  const bool overlaps = model_.device().is_on_gpu(Stage::kTts) && !segment.cache_window;
  bool started = false;
  for (int left = segment.most_tokens; started || (left > 0 && !draws.ended);) {
    const size_t full = turn_.windows == 0 ? params.first_window : Flow::kWindowTokens;
    const int wanted = segment.speaks_early ? full - turn_.buffer.size() : left;
    DrawSpeech draw(tts_, segment.cache_window ? 1 : std::min(left, wanted));
    draw.started = std::exchange(started, false);
    co_await draw;
    left -= draw.count;
    for (Tokens* list : {&turn_.buffer, &turn_.unreported, &turn_.latest.spoken}) {
      list->insert(list->end(), draw.tokens.begin(), draw.tokens.end());
    }
    if (segment.cache_window) co_await keep_latest(segment.cache_window);
    if (segment.speaks_early && turn_.buffer.size() == full) {
      // A GPU draws the next window's tokens while this one becomes sound.
      started = overlaps && left > 0 && !draws.ended;
      if (started) {
        StartSpeech ahead(tts_, std::min(left, Flow::kWindowTokens - Conformer::kLookAhead));
        co_await ahead;
      }
      co_await window(false);
      report();
    }
  }
}

Task SpeechPipeline::keep_latest(int tokens) {
  int& length = tts_.progress.length;
  if (length <= tokens) co_return;
  ShiftCache shift(Stage::kTts, tts_.cache, length - tokens, 0, tokens, {});
  co_await shift;
  length = tokens;
}

Task SpeechPipeline::thin_cache(SpeechAttention attention) {
  SpeechDecoder::Progress& progress = tts_.progress;
  if (turn_.segments == 0) co_return;
  if (attention == SpeechAttention::kSlidingRecompute) {
    progress = {.draws = progress.draws};
    FeedSpeech again(tts_, turn_.latest);
    co_await again;
  } else if (attention == SpeechAttention::kReindex) {
    if (turn_.latest_start == 0) {
      turn_.first_block_tokens = progress.length;
    } else {
      ShiftCache shift(Stage::kTts, tts_.cache, turn_.latest_start, turn_.first_block_tokens,
                       progress.length - turn_.latest_start, model_.tts().rope());
      co_await shift;
      progress.length = shift.to + shift.count;
    }
    progress.position = progress.length;
  }
}

Task SpeechPipeline::window(bool final) {
  Tokens& buffer = turn_.buffer;
  const size_t count = std::min<size_t>(buffer.size(), Flow::kWindowTokens);
  if (count == 0) co_return;
  MakeMel mel(*voice_, flow_);
  mel.tokens.assign(buffer.begin(), buffer.begin() + count);
  mel.first = turn_.windows++ == 0;
  mel.final = final;
  mel.seed = seed_;
  co_await mel;
  MakeWave wave(mel, turn_.vocoder);
  co_await wave;
  buffer.erase(buffer.begin(), buffer.begin() + count - (final ? 0 : Conformer::kLookAhead));
  // The cross-fade's gain is about 1.08.
  for (const float sample : wave.samples) samples_.push_back(std::clamp(sample, -1.0f, 1.0f));
}

void SpeechPipeline::report() {
  if (samples_.empty()) return;
  events_.push_back({.kind = Event::kSpeech,
                     .tokens = std::exchange(turn_.unreported, {}),
                     .samples = std::exchange(samples_, {})});
}

Task SpeechPipeline::finish() {
  co_await window(true);
  report();
  abandon();
}

size_t SpeechPipeline::passage_end(const Tokens& ids, size_t first) const {
  size_t last = first;
  for (float seconds = 0; seconds < kPassageSeconds && last - first < kPassageTokens;) {
    seconds += spoken_seconds(model_.tokenizer().bytes(ids[last]));
    if (++last == ids.size()) return last;
  }
  for (size_t end = last; end > first + (last - first) / 4; --end) {
    if (ends_sentence(ids[end - 1])) return end;
  }
  return last;
}

Task SpeechPipeline::read(const Group& group, const SamplingParams& params) {
  const Segment segment = {.most_tokens = kChatDraws - 1,
                           .end_barred_draws = kChatBarredDraws};  // the last draw is dropped
  const size_t width = model_.tts().input_width();
  was_cut_ = false;
  for (size_t first = 0, last = 0; first < group.ids.size(); first = last) {
    last = passage_end(group.ids, first);
    Group passage;
    passage.ids.assign(group.ids.begin() + first, group.ids.begin() + last);
    passage.hidden.assign(group.hidden.begin() + first * width,
                          group.hidden.begin() + last * width);
    tts_.progress = {.draws = tts_.progress.draws};
    co_await run_segment(passage, true, segment, params);
    was_cut_ |= !tts_.progress.draws.ended;
  }
  co_await finish();
}

Task SpeechPipeline::stream(const Group& group, bool text_finished, const SamplingParams& params) {
  const SpeechAttention attention = params.speech_attention.value_or(model_.tts().attention());
  const bool slides = attention == SpeechAttention::kSlidingWindow;
  const Segment segment = {.most_tokens = kStreamingTokens,
                           .keeps_history = true,
                           .cache_window = slides ? model_.tts().attention_window() : 0};
  co_await thin_cache(attention);
  begin_segment(group, segment.most_tokens, Conformer::kLookAhead);
  co_await run_segment(group, text_finished, segment, params);
  // A segment's last possible token is spoken and takes a position, but is never fed.
  if (std::exchange(tts_.progress.has_unfed, false)) {
    ++tts_.progress.position;
    turn_.latest.spoken.pop_back();
    was_cut_ = true;
  }
}

Task SpeechPipeline::speak_buffer() {
  while (turn_.buffer.size() >= kShortestWindow) co_await window(false);
}

Task SpeechPipeline::unit(const Group& group, bool end_of_turn, const SamplingParams& params) {
  const bool may_end = turn_.segments == 0 || end_of_turn;
  Segment segment = {.most_tokens = kUnitTokens,
                     .end_barred_draws = may_end ? 0 : kUnitTokens,
                     .filtered = false,
                     .speaks_early = false};
  const bool finishes = end_of_turn && params.finish_speech;
  const int seconds = finishes ? kLastUnitSeconds : 1;
  begin_segment(group, seconds * kUnitTokens, Conformer::kLookAhead);
  co_await run_segment(group, false, segment, params);
  co_await speak_buffer();

  SpeechDraws& draws = tts_.progress.draws;
  segment.end_barred_draws = kBarredAfterSecond;
  for (int second = 1; second < seconds && !draws.ended; ++second) {
    report();  // so that it plays while the next is made
    co_await draw_tokens(segment, params);
    co_await speak_buffer();
  }
  if (end_of_turn) {
    was_cut_ = finishes && !draws.ended;
    co_await finish();
    co_return;
  }
  // The reference draws once more and drops the token. That needs no logits, but it counts.
  draws.draw += !draws.ended;
  if (samples_.size() < op::kSampleRate)
    samples_.insert(samples_.begin(), op::kSampleRate - samples_.size(), 0.0f);
  report();
}

}  // namespace omni
