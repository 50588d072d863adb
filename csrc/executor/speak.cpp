#include "executor/speak.h"

namespace omni {
namespace {

void draw_together(const Model& model, Stream& s, std::span<Work* const> items) {
  std::vector<SpeechDecoder::State*> states;
  std::vector<int> counts;
  for (Work* item : items) {
    const auto& draw = static_cast<DrawSpeech&>(*item);
    states.push_back(&draw.state);
    counts.push_back(draw.count);
  }
  model.tts().draw_together(s, states, counts);
  for (Work* item : items) {
    auto& draw = static_cast<DrawSpeech&>(*item);
    const SpeechDraws& draws = draw.state.progress.draws;
    draw.tokens.assign(draws.tokens, draws.tokens + draws.count);
  }
}

}  // namespace

void FeedSpeech::run(const Model& model, Stream& s) {
  const SpeechDecoder& tts = model.tts();
  const Tensor hidden = s.upload_rows(block.group.hidden, tts.input_width());
  tts.feed(s, state, tts.condition(s, block.group.ids, hidden, block.text_eos));
  if (!block.spoken.empty()) tts.feed(s, state, tts.embed_codes(s, block.spoken));
}

void DrawSpeech::run(const Model& model, Stream& s) {
  if (!started) model.tts().start(s, state, count);
  const std::span<const Token> drawn = model.tts().collect(s, state);
  tokens.assign(drawn.begin(), drawn.end());
}

// An item that would overflow its cache runs alone, so that it fails alone.
BatchKey DrawSpeech::batch_key() const {
  const bool fits = state.progress.length + count < state.cache.capacity;
  return {fits && !started ? draw_together : nullptr};
}

void MakeMel::run(const Model& model, Stream& s) {
  if (first) state.assign(s, voice.start);
  s.download_onto(mel, model.flow().window(s, voice, state, tokens, final, seed));
}

}  // namespace omni
