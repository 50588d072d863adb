#include "session/work.h"

#include <algorithm>
#include <cmath>

#include "media/mel.h"

namespace omni {

void EncodeImage::run(const Networks& networks, Stream& s) {
  const int patch = networks.vision->slice_rule().patch;
  std::vector<float> all;
  for (const Picture& view : cut_views(*picture, plan)) {
    ScratchScope scope(s);
    const Tensor patches = s.upload_rows(flatten_patches(view, patch), 3 * patch * patch);
    const Size grid = {view.size.width / patch, view.size.height / patch};
    const std::vector<float> encoded = s.download(networks.vision->encode(s, patches, grid));
    all.insert(all.end(), encoded.begin(), encoded.end());
  }
  rows = std::move(all);
}

void EncodePiece::run(const Networks& networks, Stream& s) {
  rows =
      s.download(networks.audio->encode_piece(s, offline_mel(samples), padded_frames, chunk_mask));
}

void EncodeChunk::run(const Networks& networks, Stream& s) {
  rows = s.download(
      networks.audio->encode_chunk(s, s.upload_rows(mel, kMelBins), skip, count, cache, position));
}

void Row::embed(const Decoder& decoder, std::span<float> values) const {
  if (!source) return decoder.embed(key, values);
  std::copy_n(&(*source->rows)[index * values.size()], values.size(), values.begin());
}

void Decode::check_logits() const {
  OMNI_REQUIRE(std::ranges::all_of(*logits, [](float value) { return std::isfinite(value); }),
               kModel,
               "the decoder's logits are not finite, so some weights are damaged; download or "
               "convert the model again");
}

void Decode::run(const Networks& networks, Stream& s) {
  const Decoder& decoder = *networks.decoder;
  const size_t width = decoder.stack.width();
  std::vector<float> inputs(rows.size() * width);
  for (size_t i = 0; i < rows.size(); ++i) rows[i].embed(decoder, {&inputs[i * width], width});
  const Tensor x = s.upload_rows(inputs, width);
  s.tap("decoder.input", x);
  const Tensor states =
      decoder.stack.forward(s, x, s.upload(cache.causal_rows(first, x.rows)).data(),
                            std::max(hidden_rows, logits ? 1 : 0));
  if (logits) {
    const Tensor last = decoder.logits(s, states.last_rows(1));
    s.tap("decoder.logits", last);
    *logits = s.download(last);
    check_logits();
  }
  if (hidden_rows > 0) {
    const std::vector<float> values = s.download(states);
    hidden->insert(hidden->end(), values.begin(), values.end());
  }
}

void FeedSpeech::run(const Networks& networks, Stream& s) {
  const SpeechDecoder& tts = *networks.tts;
  const Tensor hidden = s.upload_rows(block.group.hidden, tts.input_width());
  tts.feed(s, state, tts.condition(s, block.group.ids, hidden, block.text_eos));
  if (!block.spoken.empty()) tts.feed(s, state, tts.embed_codes(s, block.spoken));
}

void MakeMel::run(const Networks& networks, Stream& s) {
  if (first) state.assign(s, voice.start);
  mel = s.download(networks.flow->window(s, voice, state, tokens, final, seed));
}

}  // namespace omni
