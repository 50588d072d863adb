#include "loader/model.h"

namespace omni {

template <typename Network>
const Network& Model::require(const std::unique_ptr<const Network>& part, const char* name) const {
  require_part(part != nullptr, name, special_ ? &*special_ : nullptr);
  return *part;
}

const Tokenizer& Model::tokenizer() const { return decoder(), *tokenizer_; }
const SpecialTokens& Model::special_tokens() const { return decoder(), *special_; }
const Decoder& Model::decoder() const { return require(networks_.decoder, "decoder"); }
const VisionEncoder& Model::vision() const { return require(networks_.vision, "vision"); }
const AudioEncoder& Model::audio() const { return require(networks_.audio, "audio"); }
const SpeechDecoder& Model::tts() const { return require(networks_.tts, "speech"); }
const Flow& Model::flow() const { return require(networks_.flow, "speech"); }
const Vocoder& Model::vocoder() const { return require(networks_.vocoder, "speech"); }

Sight Model::sight() const {
  return {vision().slice_rule(), vision().rows_per_view(), vision().uses_image_ids()};
}

PromptConfig Model::prompt_config() const {
  return {tokenizer(), special_tokens(), networks_.vision ? std::optional(sight()) : std::nullopt,
          networks_.audio != nullptr, decoder().stack.width()};
}

size_t Model::weight_bytes(StreamId stream) const {
  return weights_[stream] ? weights_[stream]->peak_bytes() : 0;
}

}  // namespace omni
