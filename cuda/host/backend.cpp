#include "cuda/host/backend.h"

#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "cuda/host/dispatch.h"
#include "cuda/host/pack.h"

namespace omni::cuda {
namespace {

constexpr int kOldestMajor = 8;
// Holds the patches of a picture, or a pass's rows, so that no steady step waits for room.
constexpr size_t kStagingBytes = 8 << 20;

class GpuStream final : public Stream {
 public:
  GpuStream(Gpu& gpu, std::shared_ptr<Card> card, std::shared_ptr<const Kernels> kernels)
      : Stream(gpu, gpu.precision),
        card_(std::move(card)),
        kernels_(std::move(kernels)),
        staging_(card_->allocate_pinned(kStagingBytes)),
        queue_(card_),
        dispatch_{*kernels_, queue_, scratch(), gpu.precision, gpu.multiprocessors} {}

  void write(void* device, const void* host, size_t bytes) override {
    if (card_->is_stand_in()) return;
    for (size_t done = 0, count; done < bytes; done += count) {
      count = std::min(bytes - done, kStagingBytes);
      std::byte* staged = stage(count);
      std::memcpy(staged, static_cast<const std::byte*>(host) + done, count);
      card_->call(&Driver::cuMemcpyHtoDAsync_v2, address(device) + done, staged, count,
                  queue_.flush());
    }
  }

  void read(void* host, const void* device, size_t bytes) override {
    if (card_->is_stand_in()) return void(std::memset(host, 0, bytes));
    for (size_t done = 0, count; done < bytes; done += count) {
      count = std::min(bytes - done, kStagingBytes);
      std::byte* staged = stage(count);
      card_->call(&Driver::cuMemcpyDtoHAsync_v2, staged, address(device) + done, count,
                  queue_.flush());
      synchronize();
      std::memcpy(static_cast<std::byte*>(host) + done, staged, count);
    }
  }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes == 0) return;
    card_->call(&Driver::cuMemcpyDtoDAsync_v2, address(to), address(from), bytes, queue_.flush());
  }

  void synchronize() override {
    queue_.wait();
    staged_bytes_ = 0;
  }

  // An observer should see only the steps that were needed.
  int steps_ahead() const override { return observer ? 1 : SpeechDraws::kBurst; }

  void replay(FunctionRef<void()> step) override {
    queue_.flush();
    const bool outer = std::exchange(queue_.recording, true);
    try {
      step();
    } catch (...) {
      queue_.recording = outer;
      queue_.discard();  // the memory that they name may be gone by now
      throw;
    }
    queue_.recording = outer;
    queue_.flush();
  }

  void probe(const Probe& parameters) {
    queue_.launch(kernels_->probe, {1, 1, 1, kWarp, kProbeBytes}, parameters);
  }

 private:
  void issue(const Op& op) override {
    ScratchScope scope(*this);
    dispatch_.precision = precision;
    std::visit(dispatch_, op);
  }

  // Pinned memory that no copy still under way is using.
  std::byte* stage(size_t bytes) {
    if (staged_bytes_ + bytes > kStagingBytes) synchronize();
    return staging_.get() + std::exchange(staged_bytes_, round_up(staged_bytes_ + bytes, 64));
  }

  std::shared_ptr<Card> card_;
  std::shared_ptr<const Kernels> kernels_;
  Buffer staging_;  // its release waits for the card, so the kernels outlive their launches
  size_t staged_bytes_ = 0;
  Queue queue_;
  Dispatch dispatch_;
};

}  // namespace

Gpu::Gpu(const Options& options)
    : precision(options.precision),
      platform_(options.platform),
      card_(std::make_shared<Card>(load_driver(options.platform), options.index)),
      pool_(options.threads > 0 ? options.threads : usable_cores()) {
  const CardInfo& info = card_->info();
  OMNI_REQUIRE(info.major >= kOldestMajor, kDevice, info.name, " has compute capability ",
               info.major, ".", info.minor, ", and ", kOldestMajor,
               ".0 is needed; use an Ampere GPU or a later one");
  multiprocessors = info.multiprocessors;
  kernels_ = std::make_shared<Kernels>(*card_, &load_module(platform_));
}

Gpu::Gpu(const CardInfo& card, Precision precision)
    : precision(precision),
      multiprocessors(card.multiprocessors),
      card_(std::make_shared<Card>(card)),
      kernels_(std::make_shared<Kernels>(*card_, nullptr)),
      pool_(1) {}

std::string Gpu::description() const {
  if (platform_ == Platform::kEmulator) return "cuda-emulator";
  return join_text("cuda:", card_->info().index, " (", card_->info().name, ")");
}

Matrix Gpu::pack(const MatrixSource& source, Precision wanted, Arena& arena) {
  return cuda::pack(*card_, pool_, wanted, source, arena);
}

std::unique_ptr<Stream> Gpu::open_stream() {
  return std::make_unique<GpuStream>(*this, card_, kernels_);
}

void Gpu::probe(std::span<std::byte> lanes) {
  OMNI_CHECK(lanes.size() == kWarp * sizeof(ProbeLane), "a probe has ", kWarp * sizeof(ProbeLane),
             " bytes, not ", lanes.size());
  GpuStream s(*this, card_, kernels_);
  std::byte* device = s.upload<std::byte>(lanes).data();
  s.probe({reinterpret_cast<ProbeLane*>(device)});
  s.read(lanes.data(), device, lanes.size());
}

}  // namespace omni::cuda
