// The draws of several turns, a step of each in every pass over the TTS decoder's weights.
#include "models/tts.h"

namespace omni {

void SpeechDecoder::draw_together(Stream& s, std::span<State* const> states,
                                  std::span<const int> counts) const {
  for (State* state : states) {
    state->progress.draws.count = 0;
    s.write(state->draws, &state->progress.draws, sizeof(SpeechDraws));
  }
  // Between two reads the host takes every turn to go on. One that has ended is fed to no effect.
  for (int issued = 0;; ++issued) {
    ScratchScope scope(s);
    std::vector<State*> drawing, fed;
    std::vector<CacheRow> table;
    for (size_t index = 0; index < states.size(); ++index) {
      State* state = states[index];
      const Progress& progress = state->progress;
      if (issued >= counts[index] || progress.draws.ended) continue;
      drawing.push_back(state);
      const int earlier = issued - progress.has_logits;
      if (earlier < 0) continue;
      fed.push_back(state);
      table.push_back(state->cache.causal_rows(s, progress.length + earlier, 1).front());
      table.back().position = progress.position + earlier;
    }
    if (drawing.empty()) break;

    // The sampler moves a row on, but here the host lays out each step's table.
    const std::span<CacheRow> unused = s.upload(std::vector<CacheRow>(drawing.size()));
    if (const int count = fed.size()) {
      const CacheRow* rows = s.upload(table).data();
      const Tensor x = s.scratch(count, codes_.columns);
      for (int row = 0; row < count; ++row)
        s.run(op::Gather{x.slice_rows(row, 1), codes_, &fed[row]->draws->next});
      const nn::RowGroup turns = {count, count};
      const Tensor logits = head_(s, stack_.forward(s, x, rows, count, {&turns, 1}));
      for (int row = 0; row < count; ++row)
        nn::copy(s, fed[row]->logits, logits.slice_rows(row, 1));
    }
    for (size_t index = 0; index < drawing.size(); ++index)
      s.run(op::SampleSpeech{drawing[index]->logits, drawing[index]->draws, &unused[index]});
    if ((issued + 1) % s.steps_ahead() > 0) continue;
    for (State* state : drawing) s.read(&state->progress.draws, state->draws, sizeof(SpeechDraws));
  }
  for (State* state : states) collect(s, *state);
}

}  // namespace omni
