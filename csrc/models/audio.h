// The Whisper encoder and its projector.
#pragma once

#include "nn/cache.h"
#include "nn/weights.h"

namespace omni {

class AudioEncoder {
 public:
  static constexpr int kPooledRows = 5;

  explicit AudioEncoder(const nn::Weights& weights);

  int output_width() const { return second_projection_.outputs(); }
  int max_rows() const { return positions_.rows; }
  const CacheLayout& cache_layout() const { return layout_; }

  // One piece of a whole clip. mel: [frames, 80], on the host. `padded_frames` is the length of
  // the request's longest piece. Returns the pooled rows.
  Tensor encode_piece(Stream& s, std::vector<float> mel, int padded_frames, bool chunk_mask) const;

  // One chunk of a stream. Encoder rows [skip, skip + count) of `mel` join `cache` at `position`.
  Tensor encode_chunk(Stream& s, Tensor mel, int skip, int count, const nn::KvCache& cache,
                      int position) const;

 private:
  Tensor stem(Stream& s, Tensor mel) const;
  Tensor encode(Stream& s, Tensor x, const CacheLayout& layout,
                std::span<const CacheRow> rows) const;

  int chunk_rows_;
  nn::Linear first_convolution_, second_convolution_;
  Tensor positions_;
  CacheLayout layout_;
  std::vector<nn::EncoderLayer> layers_;
  Norm output_norm_;
  nn::Linear first_projection_, second_projection_;
};

}  // namespace omni
