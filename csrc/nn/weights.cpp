#include "nn/weights.h"

#include <list>

#include "ops/reference.h"

namespace omni::nn {

Weights Weights::with(Tolerance tolerance) const {
  Weights copy = *this;
  copy.tolerance_ = tolerance;
  return copy;
}

int Weights::count(const std::string& prefix, const std::string& suffix) const {
  int count = 0;
  while (file.find(join_text(prefix, count, suffix))) ++count;
  if (count == 0) file.tensor(join_text(prefix, 0, suffix), {});  // names what is missing
  return count;
}

CacheLayout Weights::cache_layout(int layers, int heads, int width) const {
  if (heads < 1 || width % heads || width / heads > reference::kMaxHeadSize) {
    file.reject("a width of ", width, " does not make ", heads, " heads of at most ",
                reference::kMaxHeadSize);
  }
  return {cache_dtype(stream.precision), layers, heads, width / heads};
}

void Weights::require_taken(std::initializer_list<std::string_view> prefixes) const {
  // A quantizer's scales and an unmerged adapter are weights too. PyTorch's buffers are not.
  constexpr std::string_view kEndings[] = {".weight", ".bias", ".alpha", ".scale", ".lora_a"};
  for (const auto& [key, tensor] : file.tensors()) {
    const std::string_view name = key;
    const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
    const auto ends = [&](std::string_view ending) { return name.ends_with(ending); };
    OMNI_REQUIRE(taken_->contains(key) || std::ranges::none_of(prefixes, starts) ||
                     std::ranges::none_of(kEndings, ends),
                 kModel, tensor.file->path(), ": tensor ", printable(name),
                 " has no place in the network that the rest of the file describes; use a model "
                 "with MiniCPM-o 4.5's architecture");
  }
}

StoredTensor Weights::take(const std::string& name, std::initializer_list<int> shape) const {
  taken_->insert(name);
  return file.tensor(name, shape);
}

const float* Weights::vector(const std::string& name, int size) const {
  return keep(take(name, {size}).values(), size).data;
}

Tensor Weights::table(const std::string& name, int rows, int columns) const {
  const StoredTensor stored = take(name, {rows, columns});
  return keep(stored.values(), stored.shape[1]);
}

Norm Weights::layer_norm(const std::string& name, int width, float epsilon) const {
  return {Norm::kLayer, epsilon, vector(name + ".weight", width), vector(name + ".bias", width)};
}

Norm Weights::rms_norm(const std::string& name, int width, float epsilon) const {
  return {Norm::kRms, epsilon, vector(name + ".weight", width)};
}

Linear Weights::fused(const std::vector<Part>& parts, int inputs) const {
  stream.poll();
  MatrixSource source = {.inputs = inputs, .tolerance = tolerance_};
  std::list<StoredTensor> matrices;
  std::vector<float> bias;
  for (const Part& part : parts) {
    const StoredTensor& stored =
        matrices.emplace_back(take(part.name + ".weight", {part.outputs, inputs}));
    if (part.bias == Bias::kRequired || file.find(part.name + ".bias")) {
      const std::vector<float> own = take(part.name + ".bias", {stored.shape[0]}).values();
      bias.resize(source.outputs());
      bias.insert(bias.end(), own.begin(), own.end());
    }
    source.parts.push_back({.dtype = stored.dtype, .count = stored.shape[0], .tensor = &stored});
  }
  Linear layer = {stream.pack(source, arena_)};
  if (!bias.empty()) {
    bias.resize(source.outputs());
    layer.bias = keep(bias, bias.size()).data;
  }
  return layer;
}

Linear Weights::convolution(const std::string& name, int inputs, int outputs) const {
  const StoredTensor stored = take(name + ".weight", {outputs, inputs, -1});
  const size_t taps = stored.shape[2];
  const std::vector<float> from = stored.values();
  std::vector<float> to(from.size());
  for (size_t row = 0; row < from.size(); row += taps * inputs) {
    for (size_t tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < inputs; ++i) to[row + tap * inputs + i] = from[row + i * taps + tap];
    }
  }
  Linear layer = from_values(to, inputs, taps);
  layer.bias = vector(name + ".bias", layer.outputs());
  return layer;
}

Linear Weights::transposed_convolution(const std::string& name, int inputs, int stride) const {
  const StoredTensor stored = take(name + ".weight", {inputs, -1, -1});
  const size_t channels = stored.shape[1], kernel = stored.shape[2];
  const size_t taps = (kernel + stride - 1) / stride;
  const std::vector<float> from = stored.values();
  std::vector<float> to(stride * channels * taps * inputs);
  for (size_t index = 0; index < from.size(); ++index) {
    const size_t k = index % kernel, channel = index / kernel % channels,
                 input = index / kernel / channels;
    const size_t output = k % stride * channels + channel, tap = taps - 1 - k / stride;
    to[(output * taps + tap) * inputs + input] = from[index];
  }
  const std::vector<float> once = take(name + ".bias", {stored.shape[1]}).values();
  std::vector<float> bias;
  for (int phase = 0; phase < stride; ++phase) bias.insert(bias.end(), once.begin(), once.end());
  Linear layer = from_values(to, inputs, taps);
  layer.bias = keep(bias, bias.size()).data;
  return layer;
}

Linear Weights::from_values(std::span<const float> values, int inputs, int taps) const {
  const StoredRows rows = {DType::kF32, std::as_bytes(values).data(),
                           static_cast<int>(values.size() / taps / inputs)};
  return {stream.pack({{rows}, inputs, taps, tolerance_}, arena_)};
}

Tensor Weights::keep(std::span<const float> values, int columns) const {
  const Tensor kept = arena_.tensor(values.size() / columns, columns);
  stream.write(kept.data, values.data(), values.size_bytes());
  return kept;
}

Tensor Weights::keep(Tensor x) const {
  const Tensor kept = arena_.tensor(x.rows, x.columns);
  copy(stream, kept, x);
  return kept;
}

}  // namespace omni::nn
