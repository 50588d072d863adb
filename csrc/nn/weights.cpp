#include "nn/weights.h"

#include "ops/reference.h"

namespace omni::nn {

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
  return {stream.backend().cache_dtype(), layers, heads, width / heads};
}

std::vector<float> Weights::values(const std::string& name, int size) const {
  const StoredTensor* found = file.find(name);
  return (found && found->size() == size ? *found : file.tensor(name, {size})).values();
}

const float* Weights::vector(const std::string& name, int size) const {
  return keep(values(name, size), size).data;
}

Tensor Weights::table(const std::string& name, int rows, int columns) const {
  const StoredTensor& stored = file.tensor(name, {rows, columns});
  const Tensor result = keep(stored.values(), stored.shape[1]);
  file.release(stored);
  return result;
}

Norm Weights::layer_norm(const std::string& name, int width, float epsilon) const {
  return {Norm::kLayer, epsilon, vector(name + ".weight", width), vector(name + ".bias", width)};
}

Norm Weights::rms_norm(const std::string& name, int width, float epsilon) const {
  return {Norm::kRms, epsilon, vector(name + ".weight", width)};
}

Linear Weights::fused(const std::vector<std::pair<std::string, int>>& parts, int inputs) const {
  stream.poll();
  MatrixSource source = {.inputs = inputs, .tolerance = tolerance_};
  std::vector<float> bias;
  for (const auto& [name, outputs] : parts) {
    const StoredTensor& stored = file.tensor(name + ".weight", {outputs, inputs});
    if (file.find(name + ".bias")) {
      const std::vector<float> part = values(name + ".bias", stored.shape[0]);
      bias.resize(source.outputs());
      bias.insert(bias.end(), part.begin(), part.end());
    }
    source.parts.push_back({stored.dtype, stored.bytes.data(), stored.shape[0]});
  }
  Linear layer = {stream.backend().pack(source, arena_)};
  for (const auto& part : parts) file.release(*file.find(part.first + ".weight"));
  if (!bias.empty()) {
    bias.resize(source.outputs());
    layer.bias = keep(bias, bias.size()).data;
  }
  return layer;
}

Linear Weights::convolution(const std::string& name, int inputs, int outputs) const {
  const StoredTensor& stored = file.tensor(name + ".weight", {outputs, inputs, -1});
  const size_t taps = stored.shape[2];
  const std::vector<float> from = stored.values();
  std::vector<float> to(from.size());
  for (size_t row = 0; row < from.size(); row += taps * inputs) {
    for (size_t tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < inputs; ++i) to[row + tap * inputs + i] = from[row + i * taps + tap];
    }
  }
  file.release(stored);
  Linear layer = from_values(to, inputs, taps);
  layer.bias = vector(name + ".bias", layer.outputs());
  return layer;
}

Linear Weights::transposed_convolution(const std::string& name, int inputs, int stride) const {
  const StoredTensor& stored = file.tensor(name + ".weight", {inputs, -1, -1});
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
  const std::vector<float> once = values(name + ".bias", channels);
  std::vector<float> bias;
  for (int phase = 0; phase < stride; ++phase) bias.insert(bias.end(), once.begin(), once.end());
  Linear layer = from_values(to, inputs, taps);
  layer.bias = keep(bias, bias.size()).data;
  return layer;
}

Linear Weights::from_values(std::span<const float> values, int inputs, int taps) const {
  const StoredRows rows = {DType::kF32, std::as_bytes(values).data(),
                           static_cast<int>(values.size() / taps / inputs)};
  return {stream.backend().pack({{rows}, inputs, taps, tolerance_}, arena_)};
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
