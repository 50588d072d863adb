// HiFT's excitation and its two transforms.
#include "cuda/kernels/common.h"

namespace omni::cuda {

using op::kFrameSamples, op::kHarmonics, op::kStftBins, op::kStftHop, op::kStftSize;

// In cycles, and in doubles: a phase is a sum over the whole window.
struct SourceMemory {
  double partial[kHarmonics][kWarp];
  double phases[kHarmonics];     // at the middle of the frame
  double slopes[2][kHarmonics];  // for a sample, before and after the middle
};
static_assert(sizeof(SourceMemory) == kSourceBytes);

OMNI_DEVICE double cycles_per_sample(const op::HarmonicSource& op, int frame, int harmonic) {
  return (harmonic + 1.0) * fabsf(*row_of(op.pitch, frame)) / op::kSampleRate;
}

// There is no advance before the middle of the first frame or after that of the last.
OMNI_DEVICE double phase_slope(const op::HarmonicSource& op, int frame, int harmonic) {
  if (frame == 0 || frame == op.pitch.rows) return 0;
  const double rate = cycles_per_sample(op, frame, harmonic);
  return rate - floor(rate);
}

// A block for each frame, and a thread for each sample.
OMNI_DEVICE void harmonic_source(const op::HarmonicSource& op) {
  SourceMemory& memory = *dynamic_shared<SourceMemory>();
  const int frame = blockIdx.x;
  if (const int harmonic = warp_index(); harmonic < kHarmonics) {
    double sum = 0;
    for (int earlier = lane_index(); earlier <= frame; earlier += kWarp) {
      sum += phase_slope(op, earlier, harmonic);
    }
    memory.partial[harmonic][lane_index()] = sum;
  }
  sync_block();
  if (const int harmonic = thread_index(); harmonic < kHarmonics) {
    double sum = cycles_per_sample(op, 0, harmonic);
    for (int lane = 0; lane < kWarp; ++lane) sum += memory.partial[harmonic][lane];
    memory.phases[harmonic] = sum * kFrameSamples;
    memory.slopes[0][harmonic] = phase_slope(op, frame, harmonic);
    memory.slopes[1][harmonic] = phase_slope(op, frame + 1, harmonic);
  }
  sync_block();

  const bool voiced = fabsf(*row_of(op.pitch, frame)) > 10;
  const int64_t sample = int64_t{frame} * kFrameSamples + thread_index();
  const double offset = thread_index() + 0.5 - kFrameSamples / 2;
  const NoiseCursor cursor = *op.noise;
  float sum = *op.bias;
  for (int harmonic = 0; harmonic < kHarmonics; ++harmonic) {
    const uint64_t index = 2 * (kHarmonics * (cursor.first_sample + sample) + harmonic);
    const float noise = sqrtf(-2 * logf(cursor.random.uniform(index))) *
                        cosf(2 * kPi * cursor.random.uniform(index + 1));
    const double phase = memory.phases[harmonic] + offset * memory.slopes[offset > 0][harmonic];
    const float sine = sinf(2 * kPi * static_cast<float>(phase - rint(phase)));
    sum += op.weights[harmonic] * (voiced ? 0.1f * sine + 0.003f * noise : 0.1f / 3 * noise);
  }
  op.y.data[sample] = tanhf(sum);
}
OMNI_KERNEL(harmonic_source, op::HarmonicSource, kFrameSamples, harmonic_source)

// One turn of the cosine, at the start of shared memory.
class StftBasis {
 public:
  OMNI_DEVICE StftBasis() : cosines_(dynamic_shared<float>()) {
    const int n = thread_index();
    if (n < kStftSize) cosines_[n] = n % 8 == 4 ? 0 : cosf(2 * kPi * n / kStftSize);
    sync_block();
  }

  OMNI_DEVICE float window(int n) const { return 0.5f - 0.5f * cosines_[n]; }
  // Columns are the real parts, then the imaginary ones: minus a sine is a quarter turn ahead.
  OMNI_DEVICE float wave(int column, int n) const {
    const int ahead = column < kStftBins ? 0 : kStftSize / 4;
    return cosines_[(column % kStftBins * n + ahead) % kStftSize];
  }

 private:
  float* cosines_;
};

// A thread for each element of the spectrum.
OMNI_DEVICE void stft(const op::Stft& op) {
  const StftBasis basis;
  const int64_t frame = grid_thread() / (2 * kStftBins);
  const int column = grid_thread() % (2 * kStftBins);
  if (frame >= op.y.rows) return;
  const int64_t end = int64_t{op.x.rows} * op.x.columns - 1;
  float sum = 0;
  for (int n = 0; n < kStftSize; ++n) {
    const int64_t at = frame * kStftHop + n - kStftSize / 2;
    const int64_t reflected = at < 0 ? -at : at > end ? 2 * end - at : at;
    sum += op.x.data[reflected] * basis.window(n) * basis.wave(column, n);
  }
  row_of(op.y, frame)[column] = sum;
}
OMNI_KERNEL(stft, op::Stft, kElementThreads, stft)

// A thread for each sample. Hop h overlaps frames h - 1 to h + 2.
OMNI_DEVICE void inverse_stft(const op::InverseStft& op) {
  const int first_frame = static_cast<int>(blockIdx.x) * kInverseHops - 1;
  float* spectra = dynamic_shared<float>() + kStftSize;
  for (int index = thread_index(); index < (kInverseHops + 3) * kStftBins;
       index += block_threads()) {
    const int local = index / kStftBins, bin = index % kStftBins, frame = first_frame + local;
    if (frame < 0 || frame >= op.x.rows) continue;
    const float* row = row_of(op.x, frame);
    const float mirrors = bin % (kStftBins - 1) ? 2 : 1;
    const float magnitude = fminf(expf(row[bin]), 100) * mirrors / kStftSize;
    float sine, cosine;
    sincosf(sinf(row[kStftBins + bin]), &sine, &cosine);
    spectra[2 * local * kStftBins + bin] = magnitude * cosine;
    spectra[(2 * local + 1) * kStftBins + bin] = magnitude * sine;
  }
  const StftBasis basis;  // its barrier serves the spectra too

  const int hop = grid_thread() / kStftHop;
  if (hop >= op.x.rows - 1) return;
  float sum = 0, weight = 0;
  for (int frame = greater(hop - 1, 0); frame < lesser(hop + 3, op.x.rows); ++frame) {
    const int n = (hop + 2 - frame) * kStftHop + thread_index() % kStftHop;
    const float* spectrum = spectra + (frame - first_frame) * 2 * kStftBins;
    float value = 0;
    for (int column = 0; column < 2 * kStftBins; ++column) {
      value += spectrum[column] * basis.wave(column, n);
    }
    sum += value * basis.window(n);
    weight += basis.window(n) * basis.window(n);
  }
  op.y.data[grid_thread()] = fminf(fmaxf(sum / weight, -0.99f), 0.99f);
}
OMNI_KERNEL(inverse_stft, op::InverseStft, (kInverseHops * kStftHop), inverse_stft)

}  // namespace omni::cuda
