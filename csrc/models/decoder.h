// The language decoder.
#pragma once

#include "nn/transformer.h"

namespace omni {

class Decoder {
 public:
  // The file must stay open: embeddings are looked up in it, on the host.
  Decoder(const nn::Weights& weights, bool eight_bit_cache)
      : stack(weights, eight_bit_cache),
        embeddings_(weights.file.tensor("token_embd.weight", {-1, stack.width()})),
        head_(weights.linear(weights.file.find("output.weight") ? "output" : "token_embd",
                             stack.width(), vocabulary_size())) {}

  int vocabulary_size() const { return embeddings_.shape[0]; }
  void embed(int32_t token, std::span<float> row) const { embeddings_.read_row(token, row); }
  Tensor logits(Stream& s, Tensor hidden) const { return head_(s, hidden); }

  const nn::Transformer stack;

 private:
  const StoredTensor& embeddings_;
  nn::Linear head_;
};

}  // namespace omni
