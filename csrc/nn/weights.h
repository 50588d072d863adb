// Brings the tensors of a GGUF file onto a backend as layers, checking each one's shape.
#pragma once

#include <string>

#include "gguf/file.h"
#include "nn/layers.h"

namespace omni::nn {

// A name stands for its ".weight" and, if the file has one, its ".bias".
// A negative size accepts whatever the file has.
class Weights {
 public:
  Weights(const GgufFile& file, Stream& stream, Arena& arena,
          Tolerance tolerance = Tolerance::kSixteenBits)
      : file(file), stream(stream), arena_(arena), tolerance_(tolerance) {}

  Weights with(Tolerance tolerance) const { return {file, stream, arena_, tolerance}; }

  // How many of prefix + N + suffix there are, from N = 0. At least one must be.
  int count(const std::string& prefix, const std::string& suffix) const;
  CacheLayout cache_layout(int layers, int heads, int width) const;

  // These take a whole name. A vector may have any shape of that size.
  const float* vector(const std::string& name, int size) const;
  Tensor table(const std::string& name, int rows, int columns) const;

  Norm layer_norm(const std::string& name, int width, float epsilon) const;
  Norm rms_norm(const std::string& name, int width, float epsilon) const;

  Linear linear(const std::string& name, int inputs, int outputs = -1) const {
    return fused({{name, outputs}}, inputs);
  }
  // Several (name, outputs) layers on one input, as one product.
  Linear fused(const std::vector<std::pair<std::string, int>>& parts, int inputs) const;
  Linear convolution(const std::string& name, int inputs, int outputs = -1) const;
  // A convolution whose output row holds `stride` rows of the transposed one, before its padding
  // is cut. It needs taps - 1 rows of padding.
  Linear transposed_convolution(const std::string& name, int inputs, int stride) const;

  // Weights that were computed on the host. `values` is [outputs, taps, inputs].
  Linear from_values(std::span<const float> values, int inputs, int taps = 1) const;
  Tensor keep(std::span<const float> values, int columns) const;
  Tensor keep(Tensor x) const;

  const GgufFile& file;
  Stream& stream;

 private:
  std::vector<float> values(const std::string& name, int size) const;

  Arena& arena_;
  Tolerance tolerance_;
};

}  // namespace omni::nn
