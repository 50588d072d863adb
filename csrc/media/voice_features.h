// What a voice is made from, beside `speech_tokenizer_mel` of media/mel.h.
#pragma once

#include <span>
#include <vector>

namespace omni {

inline constexpr int kPromptRate = 24000;
inline constexpr int kVoiceBins = 80;

// ceil(length * to_rate / from_rate) samples, by a Hann-windowed sinc as in torchaudio.
std::vector<float> resample(std::span<const float> samples, int from_rate, int to_rate);

// The flow's mel of samples at kPromptRate, [frames, kVoiceBins]. There is a frame for each 480
// samples, and the last is repeated if `frames` asks for more.
std::vector<float> prompt_mel(std::span<const float> samples, int frames);

// Kaldi's filter bank of samples at 16 kHz, [frames, kVoiceBins], less each channel's mean.
std::vector<float> speaker_fbank(std::span<const float> samples);

}  // namespace omni
