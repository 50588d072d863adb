// The stages alone, outside any conversation.
#pragma once

#include "prompt/input_token.h"
#include "session/runtime.h"

namespace omni {

// Runs whatever tower the media tokens need, and returns their embeddings: [tokens, width].
std::vector<float> encode_tokens(Runtime& runtime, std::span<const InputToken> tokens, int width,
                                 const StopRequest& stop = {}, Client* client = nullptr);

// [views * rows_per_view, width]
std::vector<float> encode_image(Runtime& runtime, const ImagePart& image,
                                const StopRequest& stop = {});
// [tokens, width]: offline, under the chunk mask.
std::vector<float> encode_audio(Runtime& runtime, const AudioPart& audio,
                                const StopRequest& stop = {});

// As a whole utterance, or window by window if the voice is only a prompt cache.
std::vector<float> vocode(Runtime& runtime, const Tokens& tokens,
                          const std::optional<VoicePrompt>& prompt, uint32_t seed,
                          std::optional<int> steps, const StopRequest& stop = {});
// In windows of the given sizes, of which the last is final.
std::vector<float> vocode_windows(Runtime& runtime, const Tokens& tokens,
                                  std::span<const int> sizes, const Flow::PreparedVoice& voice,
                                  uint32_t seed, const StopRequest& stop = {});

}  // namespace omni
