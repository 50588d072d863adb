#include "models/hift.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace omni {
namespace {

constexpr int kStrides[] = {8, 5, 3};
constexpr int kDilations[] = {1, 3, 5};

}  // namespace

Vocoder::ResidualBlock::ResidualBlock(const nn::Weights& weights, const std::string& name,
                                      int channels) {
  for (const int dilation : kDilations) {
    const auto snake = [&](int side) {
      const std::string alpha = join_text(name, ".activations", side, ".", units.size(), ".alpha");
      return Activation{.kind = Activation::kSnake, .alpha = weights.vector(alpha, channels)};
    };
    const auto convolution = [&](int side) {
      return weights.convolution(join_text(name, ".convs", side, ".", units.size()), channels,
                                 channels);
    };
    units.push_back({snake(1), snake(2), convolution(1), convolution(2), dilation});
  }
}

void Vocoder::ResidualBlock::forward(Stream& s, Tensor y, Tensor x) const {
  for (const Unit& unit : units) {
    ScratchScope scope(s);
    const Tensor inner = unit.first(s, x,
                                    {.dilation = unit.dilation,
                                     .padding = unit.first.same(unit.dilation),
                                     .before = unit.first_snake});
    x = unit.second(
        s, inner,
        {.y = y, .padding = unit.second.same(), .before = unit.second_snake, .residual = x});
  }
}

Vocoder::Vocoder(const nn::Weights& weights, int mel_bins) {
  // An error of 0.1 Hz turns the top harmonic by most of a cycle in a second.
  const nn::Weights precise = weights.with(Tolerance::kFloat);
  int channels = mel_bins;
  for (int index = 0; index <= 8; index += 2) {
    pitch_layers_.push_back(
        precise.convolution(join_text("f0_predictor.condnet.", index), channels));
    channels = pitch_layers_.back().outputs();
  }
  pitch_output_ = precise.linear("f0_predictor.classifier", channels, 1);
  harmonic_weights_ = weights.vector("m_source.l_linear.weight", op::kHarmonics);
  harmonic_bias_ = weights.vector("m_source.l_linear.bias", 1);

  input_ = precise.convolution("conv_pre", mel_bins);
  channels = input_.outputs();
  int source_stride = op::kFrameSamples / op::kStftHop;
  for (const int stride : kStrides) {
    const int index = stages_.size();
    const std::string up = join_text("ups.", index);
    const int kernel = weights.file.tensor(up + ".weight", {channels, -1, -1}).shape[2];
    if (kernel < stride + 2)
      weights.file.reject("tensor ", up, ".weight has only ", kernel, " taps");
    source_stride /= stride;
    Stage stage = {stride, (kernel - stride) / 2, source_stride,
                   weights.transposed_convolution(up, channels, stride)};
    channels = stage.up.outputs() / stride;
    const std::string down = join_text("source_downs.", index);
    weights.file.tensor(down + ".weight",
                        {channels, 2 * op::kStftBins, source_stride > 1 ? 2 * source_stride : 1});
    stage.source_down = precise.convolution(down, 2 * op::kStftBins, channels);
    stage.source_block = {weights, join_text("source_resblocks.", index), channels};
    for (int block = 0; block < 3; ++block) {
      stage.blocks[block] = {weights, join_text("resblocks.", 3 * index + block), channels};
    }
    stages_.push_back(std::move(stage));
  }
  output_ = precise.convolution("conv_post", channels, 2 * op::kStftBins);
  weights.require_taken(
      {"f0_predictor.", "ups.", "source_downs.", "source_resblocks.", "resblocks."});

  for (int n = 0; n < 2 * kOverlapSamples; ++n) {
    fade_.push_back(0.54 - 0.46 * std::cos(2 * std::numbers::pi * n / (2 * kOverlapSamples - 1)));
  }
}

Tensor Vocoder::source(Stream& s, Tensor mel, NoiseCursor noise) const {
  Tensor x = mel;
  for (const nn::Linear& layer : pitch_layers_) {
    x = layer(s, x, {.padding = layer.same(), .after = {Activation::kElu}});
  }
  const Tensor pitch = pitch_output_(s, x);
  s.tap("vocoder.f0", pitch);
  const Tensor y = s.scratch(mel.rows, op::kFrameSamples);
  s.run(op::HarmonicSource{y, pitch, harmonic_weights_, harmonic_bias_,
                           s.upload<NoiseCursor>({&noise, 1}).data()});
  return y;
}

Tensor Vocoder::upsample(Stream& s, const Stage& stage, Tensor x, Tensor spectrum) const {
  const Tensor phases = stage.up(
      s, x, {.padding = stage.up.weight.taps - 1, .before = {Activation::kLeakyRelu, 0.1f}});
  // The last stage has the spectrum's one extra row, and gets it by reflection.
  const int extra = stage.source_stride == 1;
  const Tensor y = phases.with_columns(phases.columns / stage.stride)
                       .slice_rows(stage.trimmed_rows - extra, x.rows * stage.stride + extra);
  if (extra) nn::copy(s, y.first_rows(1), y.slice_rows(2, 1));

  const Tensor mean = s.scratch(y.rows, y.columns);
  ScratchScope scope(s);
  const Tensor branch = stage.source_down(
      s, spectrum, {.stride = stage.source_stride, .padding = stage.source_stride / 2});
  stage.source_block.forward(s, branch, branch);
  s.run(op::Combine{y, y, branch});

  constexpr float kShare = 1.0f / 3;
  stage.blocks[0].forward(s, mean, y);
  for (const int index : {1, 2}) {
    stage.blocks[index].forward(s, branch, y);
    s.run(op::Combine{mean, mean, branch, index == 1 ? kShare : 1, kShare});
  }
  return mean;
}

Tensor Vocoder::filter(Stream& s, Tensor mel, Tensor source) const {
  const Tensor spectrum = s.scratch(source.size() / op::kStftHop + 1, 2 * op::kStftBins);
  s.run(op::Stft{spectrum, source});
  Tensor x = input_(s, mel, {.padding = input_.same()});
  for (const Stage& stage : stages_) x = upsample(s, stage, x, spectrum);
  s.tap("vocoder.upsampled", x);
  const Tensor wave = s.scratch(mel.rows, op::kFrameSamples);
  s.run(op::InverseStft{
      wave, output_(s, x, {.padding = output_.same(), .before = {Activation::kLeakyRelu, 0.01f}})});
  return wave;
}

void Vocoder::window(Stream& s, State& state, std::span<const float> new_mel, bool final,
                     uint32_t seed, std::vector<float>& wave) const {
  ScratchScope scope(s);
  const bool is_first = state.wave.empty();
  const std::span<float> joined = s.host<float>(state.mel.size() + new_mel.size());
  std::ranges::copy(new_mel, std::ranges::copy(state.mel, joined.begin()).out);
  const Tensor mel = s.upload_rows(joined, input_.weight.inputs);
  OMNI_CHECK(final || mel.rows >= kOverlapFrames, "a window of ", mel.rows,
             " frames is too short to carry on from");

  const Tensor excitation = source(
      s, mel, {RandomStream::named("hift.noise", seed), state.first_frame * op::kFrameSamples});
  s.write(excitation.data, state.source.data(), state.source.size() * sizeof(float));
  s.tap("vocoder.source", excitation);
  wave.clear();
  s.download_onto(wave, filter(s, mel, excitation));
  for (size_t n = 0; n < state.wave.size(); ++n) {
    wave[n] = wave[n] * fade_[n] + state.wave[n] * fade_[kOverlapSamples + n];
  }
  if (final) return;

  state.source.clear();
  s.download_onto(state.source, excitation.last_rows(kOverlapFrames));
  state.mel.assign(joined.end() - kOverlapFrames * mel.columns, joined.end());
  state.wave.assign(wave.end() - kOverlapSamples, wave.end());
  state.first_frame += mel.rows - kOverlapFrames;
  wave.resize(wave.size() - kOverlapSamples);
  if (is_first) wave.insert(wave.begin(), kOverlapSamples, 0.0f);
}

}  // namespace omni
