// Brings the tensors of a GGUF file onto a backend as layers, checking each one's shape.
#pragma once

#include <set>
#include <string>

#include "gguf/file.h"
#include "nn/layers.h"

namespace omni::nn {

// A layer that MiniCPM-o has without a bias still gets one that the file holds.
enum class Bias { kRequired, kOptional };

// A name stands for its ".weight" and its ".bias".
// A negative size accepts whatever the file has.
class Weights {
 public:
  Weights(const GgufFile& file, Stream& stream, Arena& arena,
          Tolerance tolerance = Tolerance::kSixteenBits)
      : file(file), stream(stream), arena_(arena), tolerance_(tolerance) {}

  Weights with(Tolerance tolerance) const;
  // For the few layers of a coarse network that need more. Any other tolerance stays.
  Weights refined(Tolerance tolerance) const {
    return tolerance_ == Tolerance::kCoarseEightBits ? with(tolerance) : *this;
  }

  // How many of prefix + N + suffix there are, from N = 0. At least one must be.
  int count(const std::string& prefix, const std::string& suffix) const;
  CacheLayout cache_layout(int layers, int heads, int width) const;

  // Throws if the file has weights under one of these prefixes that no layer has taken. They would
  // be part of the network, unlike a stray tensor elsewhere.
  void require_taken(std::initializer_list<std::string_view> prefixes) const;

  // These take a whole name.
  StoredTensor take(const std::string& name, std::initializer_list<int> shape) const;
  const float* vector(const std::string& name, int size) const;
  Tensor table(const std::string& name, int rows, int columns) const;

  Norm layer_norm(const std::string& name, int width, float epsilon) const;
  Norm rms_norm(const std::string& name, int width, float epsilon) const;

  Linear linear(const std::string& name, int inputs, int outputs = -1,
                Bias bias = Bias::kRequired) const {
    return fused({{name, outputs, bias}}, inputs);
  }
  struct Part {
    std::string name;
    int outputs;
    Bias bias = Bias::kRequired;
  };
  // Several layers on one input, as one product.
  Linear fused(const std::vector<Part>& parts, int inputs) const;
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
  Arena& arena_;
  Tolerance tolerance_;
  // Shared with the copies that `with` makes.
  std::shared_ptr<std::set<std::string>> taken_ = std::make_shared<std::set<std::string>>();
};

}  // namespace omni::nn
