// The HiFT vocoder: mel frames to 24 kHz samples.
#pragma once

#include <array>

#include "nn/weights.h"

namespace omni {

class Vocoder {
 public:
  static constexpr int kOverlapFrames = 8;
  static constexpr int kOverlapSamples = kOverlapFrames * op::kFrameSamples;

  // What one window of a turn leaves to the next. All of it is on the host, and empty at first.
  struct State {
    std::vector<float> mel, source, wave;
    int64_t first_frame = 0;  // where `mel` begins in the turn
  };

  Vocoder(const nn::Weights& weights, int mel_bins);

  // mel: [frames, bins]. `wave` becomes what can be played; a window that is not final withholds
  // its end.
  void window(Stream& s, State& state, std::span<const float> mel, bool final, uint32_t seed,
              std::vector<float>& wave) const;

 private:
  struct ResidualBlock {
    struct Unit {
      Activation first_snake, second_snake;
      nn::Linear first, second;
      int dilation;
    };
    std::vector<Unit> units;

    ResidualBlock() = default;
    ResidualBlock(const nn::Weights& weights, const std::string& name, int channels);
    void forward(Stream& s, Tensor y, Tensor x) const;
  };

  struct Stage {
    int stride, trimmed_rows, source_stride;
    nn::Linear up, source_down;
    ResidualBlock source_block;
    std::array<ResidualBlock, 3> blocks;
  };

  Tensor source(Stream& s, Tensor mel, NoiseCursor noise) const;
  Tensor filter(Stream& s, Tensor mel, Tensor source) const;
  Tensor upsample(Stream& s, const Stage& stage, Tensor x, Tensor spectrum) const;

  std::vector<nn::Linear> pitch_layers_;
  nn::Linear pitch_output_, input_, output_;
  const float *harmonic_weights_, *harmonic_bias_;
  std::vector<Stage> stages_;
  std::vector<float> fade_;  // rises over one overlap and falls over another
};

}  // namespace omni
