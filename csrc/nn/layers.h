// The layers that every network is made of. Results go to the stream's scratch.
#pragma once

#include "ops/backend.h"

namespace omni::nn {

inline constexpr Activation kRelu = {Activation::kLeakyRelu};
inline constexpr Activation kSilu = {Activation::kSilu};

// A linear layer or a convolution.
struct Linear {
  Matrix weight;
  const float* bias = nullptr;

  int outputs() const { return weight.outputs; }
  // The padding that keeps the length.
  int same(int dilation = 1) const { return dilation * (weight.taps - 1) / 2; }

  // `options` may set anything but the input and the weights. The padding applies to both ends.
  Tensor operator()(Stream& s, Tensor x, op::Linear options = {}) const;
  // total += layer(x)
  void add_to(Stream& s, Tensor total, Tensor x, op::Linear options = {}) const;
};

Tensor normalize(Stream& s, Tensor x, const Norm& norm, Activation after = {});
Tensor gather(Stream& s, Tensor table, std::span<const int32_t> indices);
void add_gathered(Stream& s, Tensor total, Tensor table, std::span<const int32_t> indices);
inline void copy(Stream& s, Tensor to, Tensor from) { s.run(op::Combine{.y = to, .x = from}); }
Tensor zeros(Stream& s, int rows, int columns);

// Returns `tail` followed by `x`, and leaves the end of that in `tail`: the input and the state of
// a causal convolution.
Tensor extend(Stream& s, Tensor tail, Tensor x);

// Consecutive rows of a ragged pass, in which `sequences` sequences of one length take turns.
struct RowGroup {
  int rows, sequences;
};

// Where a layer's attention keeps its keys, and what each row sees.
struct AttentionPlace {
  CacheLayout layout;
  int layer;
  const CacheRow* rows;
  int sequences = 1;
  std::span<const RowGroup> groups = {};  // if there are any, they take the place of `sequences`
};

// qkv: [rows, queries + keys + values], which it overwrites. `options` may set norms and RoPE.
Tensor self_attention(Stream& s, Tensor qkv, const AttentionPlace& place, op::Append options = {},
                      const op::Relative& relative = {});

// The pre-norm layer of SigLIP, Whisper and the conformer.
struct EncoderLayer {
  Norm attention_norm, mlp_norm;
  Linear qkv, attention_out, up, down;
  Activation activation;

  void forward(Stream& s, Tensor x, const AttentionPlace& place,
               const op::Relative& relative = {}) const;
};

}  // namespace omni::nn
