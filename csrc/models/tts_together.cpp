// The draws of several turns, a step of each in every pass over the TTS decoder's weights.
#include "models/tts.h"

namespace omni {

void SpeechDecoder::draw_together(Stream& s, std::span<State* const> states,
                                  std::span<const int> counts) const {
  for (State* state : states) {
    state->progress.draws.count = 0;
    s.write(state->draws, &state->progress.draws, sizeof(SpeechDraws));
  }
  for (int issued = 0;; ++issued) {
    ScratchScope scope(s);
    std::vector<State*> drawing, fed;
    std::vector<int32_t> tokens;
    std::vector<CacheRow> table;
    for (size_t index = 0; index < states.size(); ++index) {
      State* state = states[index];
      Progress& progress = state->progress;
      if (issued >= counts[index] || progress.draws.ended) continue;
      drawing.push_back(state);
      if (progress.has_logits) continue;
      fed.push_back(state);
      tokens.push_back(progress.draws.next);
      table.push_back(state->cache.causal_rows(progress.length++, 1).front());
      table.back().position = progress.position++;
    }
    if (drawing.empty()) return;

    if (const int count = fed.size()) {
      const Tensor x = nn::gather(s, codes_, tokens);
      const Tensor logits = head_(s, stack_.forward(s, x, s.upload(table).data(), count, count));
      for (int row = 0; row < count; ++row)
        nn::copy(s, fed[row]->logits, logits.slice_rows(row, 1));
    }
    // The sampler moves a row on, but here the host lays out each step's table.
    const std::span<CacheRow> unused = s.upload(std::vector<CacheRow>(drawing.size()));
    for (size_t index = 0; index < drawing.size(); ++index)
      s.run(op::SampleSpeech{drawing[index]->logits, drawing[index]->draws, &unused[index]});
    for (State* state : drawing) {
      Progress& progress = state->progress;
      s.read(&progress.draws, state->draws, sizeof(SpeechDraws));
      progress.has_logits = false;
      progress.has_unfed = !progress.draws.ended;
    }
  }
}

}  // namespace omni
