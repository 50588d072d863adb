// The stages alone, outside any conversation.
#pragma once

#include "session/model.h"
#include "session/steps.h"

namespace omni {

// Drives `steps` to their end.
void run_steps(const Model& model, Steps steps);

// Runs whatever the media rows need, and returns them as [rows, width].
std::vector<float> encode_rows(const Model& model, std::span<const Row> rows, int width,
                               const StopRequest& stop = {});

// [views * rows_per_view, width]
std::vector<float> encode_image(const Model& model, const ImagePart& image,
                                const StopRequest& stop = {});
// [rows, width]: offline, under the chunk mask.
std::vector<float> encode_audio(const Model& model, const AudioPart& audio,
                                const StopRequest& stop = {});

// As a whole utterance, or window by window if the voice is only a prompt cache.
std::vector<float> vocode(const Model& model, const Tokens& tokens,
                          const std::optional<VoicePrompt>& prompt, uint32_t seed,
                          std::optional<int> steps, const StopRequest& stop = {});
// In windows of the given sizes, of which the last is final.
std::vector<float> vocode_windows(const Model& model, const Tokens& tokens,
                                  std::span<const int> sizes, const Flow::Voice& voice,
                                  uint32_t seed, const StopRequest& stop = {});

}  // namespace omni
