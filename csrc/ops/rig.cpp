#include "ops/rig.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "gguf/blocks.h"
#include "gguf/quantize.h"
#include "ops/reference.h"

namespace omni {
namespace {

size_t values_in(DType dtype, size_t bytes) {
  return bytes / traits(dtype).block_bytes * traits(dtype).block_values;
}

Buffer allocate_on_heap(size_t bytes) {
  return Buffer(static_cast<std::byte*>(std::calloc(std::max<size_t>(bytes, 1), 1)), std::free);
}

class ReferenceStream final : public Stream {
 public:
  using Stream::Stream;

  void write(void* device, const void* host, size_t bytes) override { copy(device, host, bytes); }
  void read(void* host, const void* device, size_t bytes) override { copy(host, device, bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

 private:
  void issue(const Op& op) override { reference::run(op, 0, reference::extent(op)); }
};

class ReferenceBackend final : public Backend {
  std::string description() const override { return "cpu (reference)"; }
  size_t free_bytes() const override { return SIZE_MAX; }
  Buffer allocate(size_t bytes) override { return allocate_on_heap(bytes); }
  Matrix pack(const MatrixSource& source, Precision, Arena& arena) override {
    return reference::pack(source, arena);
  }
  std::unique_ptr<Stream> open_stream() override {
    return std::make_unique<ReferenceStream>(*this, Precision::kExact);
  }
};

}  // namespace

Rig::Rig(Backend& backend)
    : backend_(backend),
      on_host_(backend.description().starts_with("cpu")),
      stream_(backend.open_stream()) {}

Buffer Rig::allocate(size_t bytes) {
  return on_host_ ? allocate_on_heap(bytes) : backend_.allocate(bytes);
}

std::vector<float> Rig::values(size_t count, float deviation) {
  std::vector<float> result(count);
  for (float& value : result) value = deviation * normal_(random_);
  return result;
}

Tensor Rig::tensor(int rows, int columns, int gap, float deviation) {
  const int stride = columns + gap;
  float* data = place(values(static_cast<size_t>(rows) * stride, deviation));
  watched_.push_back({data, rows, stride, stride});
  return {data, rows, columns, stride};
}

const Matrix* Rig::matrix(const std::vector<std::pair<DType, int>>& parts, int inputs, int taps,
                          Tolerance tolerance) {
  MatrixSource source = {.inputs = inputs, .taps = taps, .tolerance = tolerance};
  std::vector<std::vector<std::byte>> stored;
  for (const auto& [dtype, outputs] : parts) {
    const std::vector<float> weights =
        values(size_t(outputs) * taps * inputs, 1 / std::sqrt(taps * inputs));
    quantize(dtype, weights, stored.emplace_back(byte_size(dtype, weights.size())).data());
    source.parts.push_back({dtype, stored.back().data(), outputs});
  }
  return matrices_.emplace_back(std::make_unique<Matrix>(stream_->pack(source, weights_))).get();
}

std::byte* Rig::cache(const CacheLayout& layout, int capacity) {
  std::vector<std::byte> bytes(layout.bytes(capacity));
  quantize(layout.dtype, values(values_in(layout.dtype, bytes.size())), bytes.data());
  return caches_.emplace_back(layout.dtype, std::span(place(bytes), bytes.size())).second.data();
}

const CacheRow* Rig::cache_rows(const CacheLayout& layout, int rows, int cached, int block,
                                int sequences) {
  std::vector<CacheRow> table(rows * sequences);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int end = cached + rows;
    std::byte* own = cache(layout, end);
    for (int t = 0; t < rows; ++t) {
      table[t * sequences + sequence] = {own, end, cached + t, 900 + t,
                                         std::min(end, cached + (t / block + 1) * block)};
    }
  }
  return place(table);
}

Rope Rig::rope(int head_size, bool adjacent) {
  std::vector<float> frequencies;
  for (int i = 0; i < head_size; i += 2)
    frequencies.push_back(std::pow(1e4f, -1.0f * i / head_size));
  return {place(frequencies), adjacent};
}

std::vector<std::vector<float>> Rig::results() {
  std::vector<std::vector<float>> all = {noted};
  for (const Tensor x : watched_) all.push_back(stream_->download(x));
  for (const auto& [dtype, device] : caches_) {
    std::vector<std::byte> bytes(device.size());
    stream_->read(bytes.data(), device.data(), bytes.size());
    dequantize(dtype, bytes.data(), all.emplace_back(values_in(dtype, bytes.size())));
  }
  return all;
}

double error_against_reference(Backend& backend, FunctionRef<void(Rig&)> work) {
  ReferenceBackend reference;
  Rig tested(backend), plain(reference);
  work(tested);
  work(plain);
  const auto got = tested.results(), want = plain.results();
  double worst = 0;
  for (size_t index = 0; index < want.size(); ++index) {
    if (got[index].size() != want[index].size()) return INFINITY;
    double squares = 0;
    for (const double value : want[index]) squares += value * value;
    const double typical = std::sqrt(squares / want[index].size());
    for (size_t i = 0; i < want[index].size(); ++i) {
      const double error = std::abs(got[index][i] - want[index][i]) /
                           std::max<double>({typical, std::abs(want[index][i]), 1e-30});
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  return worst;
}

}  // namespace omni
