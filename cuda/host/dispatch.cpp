#include "cuda/host/dispatch.h"

#include "ops/reference.h"

namespace omni::cuda {
namespace {

static_assert(kMaxHeadSize == reference::kMaxHeadSize);
constexpr int kMaxKeySplits = 16;

Shape over_elements(Tensor y) { return spread(divide_up(y.size(), kThreadElements)); }

}  // namespace

void Dispatch::operator()(const op::Normalize& op) const {
  const int threads = std::clamp(round_up(op.x.columns / 8, kWarp), kWarp, kNormThreads);
  queue.launch(kernels.normalize, {op.x.rows, 1, 1, threads, kReductionBytes}, op);
}

void Dispatch::operator()(const op::Combine& op) const {
  queue.launch(kernels.combine, over_elements(op.y), op);
}

void Dispatch::operator()(const op::Swiglu& op) const {
  queue.launch(kernels.swiglu, over_elements(op.y), op);
}

void Dispatch::operator()(const op::Gather& op) const {
  queue.launch(kernels.gather, over_elements(op.y), op);
}

void Dispatch::operator()(const op::Append& op) const {
  const int heads = 2 * op.layout.heads + op.q.columns / op.layout.head_size;
  queue.launch(kernels.caches.at(op.layout.dtype).append,
               {op.k.rows, divide_up(heads, kAppendWarps), 1, kAppendWarps * kWarp,
                kAppendWarps * kHeadBytes},
               op);
}

void Dispatch::operator()(const op::Attend& op) const {
  if (op.q.rows == 0) return;
  const Kernels::Caches& choices = kernels.caches.at(op.layout.dtype);
  const int size = op.layout.head_size, heads = op.q.columns / size;
  const int rows = op.q.rows / op.sequences;
  const auto flash = choices.flash_attention.find(size);
  if (precision == Precision::kExact || op.relative.table ||
      flash == choices.flash_attention.end()) {
    const bool aligned = size % 4 == 0 && has_aligned_rows(op.relative.table);
    return queue.launch(aligned ? choices.float_attention : choices.unaligned_attention,
                        {divide_up(rows, kFloatQueries), heads, op.sequences, kFloatKeys,
                         float_attention_bytes(size)},
                        op);
  }

  // Few queries leave most of the card idle, so blocks share out the keys as well.
  Shape shape = {divide_up(rows * heads / op.layout.heads, kFlashQueries),
                 op.layout.heads * op.sequences, 1, kFlashThreads, flash_bytes(size)};
  shape.z = std::clamp<int64_t>(2 * multiprocessors / (shape.x * shape.y), 1, kMaxKeySplits);
  FlashAttention parameters = {op, static_cast<int>(shape.z)};
  if (shape.z > 1) {
    parameters.partials = scratch.array<float>(shape.z * op.q.rows * heads * (size + 2)).data();
  }
  queue.launch(flash->second, shape, parameters);
  if (shape.z > 1) queue.launch(kernels.merge_attention, spread(op.y.size()), parameters);
}

void Dispatch::operator()(const op::Move& op) const {
  queue.launch(
      kernels.caches.at(op.layout.dtype).move,
      {op.layout.layers * 2 * op.layout.heads, 1, 1, kMoveWarps * kWarp, kMoveWarps * kHeadBytes},
      op);
}

void Dispatch::operator()(const op::SampleSpeech& op) const {
  queue.launch(kernels.sample_speech, {1, 1, 1, kSamplerThreads, kSamplerBytes}, op);
}

void Dispatch::operator()(const op::HarmonicSource& op) const {
  queue.launch(kernels.harmonic_source, {op.pitch.rows, 1, 1, op::kFrameSamples, kSourceBytes}, op);
}

void Dispatch::operator()(const op::Stft& op) const {
  queue.launch(kernels.stft, spread(op.y.size(), 4 * op::kStftSize), op);
}

void Dispatch::operator()(const op::InverseStft& op) const {
  queue.launch(
      kernels.inverse_stft,
      {divide_up(op.x.rows - 1, kInverseHops), 1, 1, kInverseHops * op::kStftHop, kInverseBytes},
      op);
}

}  // namespace omni::cuda
