#include "cpu/backend.h"

#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/host.h"
#include "cpu/machine.h"
#include "cpu/profiler.h"
#include "ops/reference.h"

namespace omni::cpu {
namespace {

// Each returns whether it ran the op. The rest are cheap, and run as their reference.
bool run_tuned(const Machine& machine, const op::Linear& op, Stream& stream) {
  ScratchScope scope(stream);
  linear(machine, op, stream.scratch());
  return true;
}

bool run_tuned(const Machine& machine, const op::Normalize& op, Stream&) {
  machine.pool.run_ranges(op.x.rows, row_grain(op.x.columns), [&](int first, int last) {
    for (int t = first; t < last; ++t) {
      machine.kernels.normalize(op.norm, op.after, op.x.row(t), op.x.columns, op.y.row(t));
    }
  });
  return true;
}

bool run_tuned(const Machine& machine, const op::Swiglu& op, Stream&) {
  machine.pool.run_ranges(op.y.rows, row_grain(op.y.columns), [&](int first, int last) {
    for (int t = first; t < last; ++t) {
      machine.kernels.swiglu(op.gate.row(t), op.up.row(t), op.y.columns, op.y.row(t));
    }
  });
  return true;
}

bool run_tuned(const Machine& machine, const op::Append& op, Stream&) {
  append(machine, op);
  return true;
}

bool run_tuned(const Machine& machine, const op::Attend& op, Stream&) {
  return attend(machine, op);
}

bool run_tuned(const Machine&, const auto&, Stream&) { return false; }

class CpuStream final : public Stream {
 public:
  CpuStream(Backend& backend, const Kernels* kernels, ThreadPool& pool, Precision precision)
      : Stream(backend, precision), pool_(pool) {
    if (kernels) machine_.emplace(Machine{*kernels, pool, precision});
  }

  void write(void* device, const void* host, size_t bytes) override { copy(device, host, bytes); }
  void read(void* host, const void* device, size_t bytes) override { copy(host, device, bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

 private:
  void issue(const Op& op) override {
    if (machine_) machine_->precision = precision;
    profiler::time(machine_ ? &*machine_ : nullptr, op, [&] { dispatch(op); });
  }

  void dispatch(const Op& op) {
    const auto tuned = [&](const auto& each) { return run_tuned(*machine_, each, *this); };
    if (machine_ && std::visit(tuned, op)) return;
    pool_.run_ranges(reference::extent(op), 8,
                     [&](int first, int last) { reference::run(op, first, last); });
  }

  ThreadPool& pool_;
  std::optional<Machine> machine_;  // unset for the scalar ops
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Options& options)
      : kernels_(options.kernels ? options.kernels
                                 : kernels_for(options.isa.empty() ? default_isa() : options.isa)),
        precision_(options.precision),
        pool_(options.threads > 0 ? options.threads : usable_cores()) {}

  std::string description() const override {
    return join_text("cpu (", kernels_ ? kernels_->name : "scalar", ", ", pool_.size(),
                     pool_.size() > 1 ? " threads)" : " thread)");
  }
  size_t free_bytes() const override { return available_memory(); }
  Buffer allocate(size_t bytes) override { return allocate_pages(bytes); }
  void expect_sparse_use(std::span<std::byte> pages) override { use_small_pages(pages); }

  Matrix pack(const MatrixSource& source, Precision precision, Arena& arena) override {
    return kernels_ ? cpu::pack({*kernels_, pool_, precision}, source, arena)
                    : reference::pack(source, arena);
  }
  std::unique_ptr<Stream> open_stream() override {
    return std::make_unique<CpuStream>(*this, kernels_, pool_, precision_);
  }

 private:
  const Kernels* kernels_;
  Precision precision_;
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Options& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace omni::cpu
