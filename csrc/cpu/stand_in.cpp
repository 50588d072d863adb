// A backend that runs nothing and holds nothing, but whose arenas count what a CPU's would take.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/machine.h"
#include "gguf/blocks.h"

namespace omni::cpu {
namespace {

class IdleStream final : public Stream {
 public:
  using Stream::Stream;

  void write(void*, const void*, size_t) override {}
  void read(void* host, const void*, size_t bytes) override { std::memset(host, 0, bytes); }
  void copy(void*, const void*, size_t) override {}

 private:
  void issue(const Op&) override {}
};

class StandIn final : public Backend {
 public:
  explicit StandIn(Precision precision) : precision_(precision) {}

  std::string description() const override { return "a stand-in"; }
  size_t free_bytes() const override { return SIZE_MAX; }
  Buffer allocate(size_t) override {
    return {Buffer(), reinterpret_cast<std::byte*>(Arena::kAlignment)};  // never read or written
  }

  Matrix pack(const MatrixSource& source, Precision precision, Arena& arena) override {
    for (const MatrixSource& run : source.split_by_type()) {
      const size_t stored = run.outputs() * byte_size(run.parts[0].dtype, run.taps * run.inputs);
      arena.bytes(kernels_ ? plan_part(*kernels_, precision, run).bytes() : stored);
    }
    return {source.outputs(), source.taps, source.inputs};
  }
  std::unique_ptr<Stream> open_stream() override {
    return std::make_unique<IdleStream>(*this, precision_);
  }

 private:
  const Kernels* kernels_ = kernels_for(default_isa());
  Precision precision_;
};

}  // namespace

std::unique_ptr<Backend> make_stand_in(Precision precision) {
  return std::make_unique<StandIn>(precision);
}

}  // namespace omni::cpu
