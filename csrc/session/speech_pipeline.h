// Turns the groups that the decoder hands over into Speech events, one turn at a time.
#pragma once

#include <deque>

#include "executor/task.h"
#include "session/archive.h"
#include "session/events.h"

namespace omni {

class SpeechPipeline {
 public:
  // How far a turn has come. It is empty between turns.
  struct Turn {
    int segments = 0;
    Tokens buffer;      // waiting for a window
    Tokens unreported;  // drawn since the last event
    int windows = 0;
    Vocoder::State vocoder;
    // For the attention types that rebuild or thin out the cache.
    SpeechBlock latest;
    int first_block_tokens = 0;
    int latest_start = 0;
  };

  SpeechPipeline(Runtime& runtime, std::shared_ptr<const Flow::PreparedVoice> voice, uint32_t seed,
                 std::deque<Event>& events);

  const Flow::PreparedVoice& voice() const { return *voice_; }
  // Whether speech ran into its draw limit since the turn began.
  bool was_cut() const { return was_cut_; }
  void abandon();
  bool is_in_turn() const { return turn_.segments > 0; }
  // Of a duplex turn, between two of its units.
  void fields(Archive& archive);

  // One turn in chat.
  Task read(const Group& group, const SamplingParams& params);
  // A chunk of a streamed reply. `finish` ends the turn.
  Task stream(const Group& group, bool text_finished, const SamplingParams& params);
  Task finish();
  // A second of a duplex turn.
  Task unit(const Group& group, bool end_of_turn, const SamplingParams& params);

 private:
  // One feed of text to the TTS decoder, and the draws that follow it.
  struct Segment {
    int most_tokens;
    int end_barred_draws = 0;
    bool filtered = true;
    bool keeps_history = false;
    bool speaks_early = true;  // a window as soon as the buffer has one
    int cache_window = 0;
  };

  void begin_segment(const Group& group, int most_tokens, int silences);
  Task run_segment(const Group& group, bool text_eos, Segment segment,
                   const SamplingParams& params);
  Task draw_tokens(Segment segment, const SamplingParams& params);
  Task speak_buffer();
  Task thin_cache(SpeechAttention attention);
  Task keep_latest(int tokens);
  Task window(bool final);
  void report();
  bool ends_sentence(Token token) const;
  size_t passage_end(const Tokens& ids, size_t first) const;

  const Model& model_;
  std::shared_ptr<const Flow::PreparedVoice> voice_;
  uint32_t seed_;
  std::deque<Event>& events_;
  Arena tts_arena_, flow_arena_;
  SpeechDecoder::State tts_;
  Flow::State flow_;
  Turn turn_;
  std::vector<float> samples_;  // made since the last event
  bool was_cut_ = false;
};

}  // namespace omni
