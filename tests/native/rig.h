// Runs one seeded piece of work on a backend and on the scalar reference, and compares them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

#include "check.h"
#include "cpu/backend.h"
#include "gguf/blocks.h"
#include "gguf/quantize.h"

namespace omni::testing {

inline size_t values_in(DType dtype, size_t bytes) {
  return bytes / traits(dtype).block_bytes * traits(dtype).block_values;
}

// Every buffer is an allocation of its own, so that a sanitizer sees any step outside it.
class Rig : Allocator {
 public:
  Rig(Backend& backend, bool on_host)
      : backend_(backend), on_host_(on_host), stream_(backend.open_stream()) {}

  Stream& stream() { return *stream_; }

  std::vector<float> values(size_t count, float deviation = 1) {
    std::vector<float> result(count);
    for (float& value : result) value = deviation * normal_(random_);
    return result;
  }

  template <typename T>
  T* place(const std::vector<T>& host) {
    std::byte* device = buffers_.emplace_back(allocate(host.size() * sizeof(T))).get();
    stream_->write(device, host.data(), host.size() * sizeof(T));
    return reinterpret_cast<T*>(device);
  }

  // `gap` columns lie between its rows, and must come through unchanged.
  Tensor tensor(int rows, int columns, int gap = 0, float deviation = 1) {
    const int stride = columns + gap;
    float* data = place(values(static_cast<size_t>(rows) * stride, deviation));
    watched_.push_back({data, rows, stride, stride});
    return {data, rows, columns, stride};
  }
  // For an input that the op may overwrite.
  void unwatch_last() { watched_.pop_back(); }

  const Matrix* matrix(std::vector<std::pair<DType, int>> parts, int inputs, int taps,
                       Tolerance tolerance) {
    MatrixSource source = {.inputs = inputs, .taps = taps, .tolerance = tolerance};
    std::vector<std::vector<std::byte>> stored;
    for (const auto& [dtype, outputs] : parts) {
      const std::vector<float> weights =
          values(size_t(outputs) * taps * inputs, 1 / std::sqrt(taps * inputs));
      quantize(dtype, weights, stored.emplace_back(byte_size(dtype, weights.size())).data());
      source.parts.push_back({dtype, stored.back().data(), outputs});
    }
    return matrices_.emplace_back(std::make_unique<Matrix>(backend_.pack(source, weights_))).get();
  }

  std::byte* cache(const CacheLayout& layout, int capacity) {
    std::vector<std::byte> bytes(layout.bytes(capacity));
    quantize(layout.dtype, values(values_in(layout.dtype, bytes.size())), bytes.data());
    return caches_.emplace_back(layout.dtype, std::span(place(bytes), bytes.size())).second.data();
  }

  // The contents of every watched tensor and cache, and whatever else was noted.
  std::vector<std::vector<float>> results();
  std::vector<float> noted;

 private:
  Buffer allocate(size_t bytes) override {
    if (!on_host_) return backend_.allocate(bytes);
    return Buffer(static_cast<std::byte*>(std::calloc(std::max<size_t>(bytes, 1), 1)), std::free);
  }

  Backend& backend_;
  bool on_host_;
  std::unique_ptr<Stream> stream_;
  Arena weights_{*this, 1};
  std::mt19937 random_{7};
  std::normal_distribution<float> normal_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  std::vector<Tensor> watched_;
  std::vector<std::pair<DType, std::span<std::byte>>> caches_;
};

inline std::vector<std::vector<float>> Rig::results() {
  std::vector<std::vector<float>> all = {noted};
  for (const Tensor x : watched_) all.push_back(stream_->download(x));
  for (const auto& [dtype, device] : caches_) {
    std::vector<std::byte> bytes(device.size());
    stream_->read(bytes.data(), device.data(), bytes.size());
    dequantize(dtype, bytes.data(), all.emplace_back(values_in(dtype, bytes.size())));
  }
  return all;
}

// Every value must be within `tolerance` of the reference's, relative to the greater of its own
// size and its tensor's root mean square.
inline void compare(Backend& backend, Backend& reference, double tolerance, const std::string& name,
                    const std::function<void(Rig&)>& work) {
  Rig tested(backend, backend.description().starts_with("cpu")), plain(reference, true);
  work(tested);
  work(plain);
  const auto got = tested.results(), want = plain.results();
  double worst = 0;
  for (size_t index = 0; index < want.size(); ++index) {
    double squares = 0;
    for (const double value : want[index]) squares += value * value;
    const double typical = std::sqrt(squares / want[index].size());
    for (size_t i = 0; i < want[index].size(); ++i) {
      const double error = std::abs(got[index][i] - want[index][i]) /
                           std::max<double>({typical, std::abs(want[index][i]), 1e-30});
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  check(worst <= tolerance, name, " on ", backend.description(), ": error ", worst, " exceeds ",
        tolerance);
}

}  // namespace omni::testing
