// Stored weights become the panels that kernels.h describes.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/machine.h"
#include "ops/row_reader.h"

namespace omni::cpu {
namespace {

template <typename T>
void put(std::byte* base, size_t index, T value) {
  std::memcpy(base + index * sizeof value, &value, sizeof value);
}

// `row` is [taps, inputs].
void pack_dense_row(Dense format, const float* row, int taps, int inputs, std::byte* panel,
                    int column, size_t width) {
  const int count = taps * inputs;
  if (format == Dense::kFloat) {
    for (int k = 0; k < count; ++k) put(panel, k * width + column, row[k]);
  } else if (format == Dense::kHalf) {
    for (int k = 0; k < count; ++k) put(panel, k * width + column, float_to_half(row[k]));
  } else {
    for (int tap = 0, word = 0; tap < taps; ++tap, row += inputs) {
      for (int i = 0; i < inputs; i += 2, ++word) {
        const uint32_t high = i + 1 < inputs ? float_to_bfloat(row[i + 1]) : 0;
        put(panel, word * width + column, float_to_bfloat(row[i]) | high << 16);
      }
    }
  }
}

void pack_codes(int bits, const uint8_t* codes, std::byte* group, int column, size_t width) {
  uint32_t quads[8], vectors[8] = {};
  std::memcpy(quads, codes, sizeof quads);
  if (bits == 8) {
    std::memcpy(vectors, quads, sizeof quads);
  } else {
    for (int v = 0; v < 4; ++v)
      vectors[v] = (quads[v] & 0x0f0f0f0f) | (quads[v + 4] & 0x0f0f0f0f) << 4;
    for (int q = 0; q < 8 && bits > 4; ++q) {
      const int bit = q * (bits - 4);
      vectors[4 + bit / 8] |= (quads[q] >> 4 & 0x03030303) << bit % 8;
    }
  }
  for (int v = 0; v < bits; ++v) put(group, v * width + column, vectors[v]);
}

// Returns where the next block goes.
std::byte* pack_block(DType dtype, const Block& block, std::byte* at, int column, size_t width) {
  const int bits = code_bits(dtype);
  const size_t step = group_bytes(dtype) * width;
  if (!is_k_quant(dtype)) {
    pack_codes(bits, block.codes, at, column, width);
    put(at + 4 * bits * width, column, block.scale);
    if (!code_offset(dtype)) put(at + 4 * bits * width, width + column, block.minimum);
    return at + step;
  }
  put(at, column, block.scale);
  put(at, width + column, block.minimum);
  at += kSuperHeaderBytes * width;
  for (int group = 0; group < 8; ++group, at += step) {
    pack_codes(bits, block.codes + group * kGroupValues, at, column, width);
    put(at + 4 * bits * width, column, block.first[group]);
    put(at + 4 * bits * width, width + column, block.second[group]);
  }
  return at;
}

void round_to_bytes(std::span<const float> given, Rounding rounding, Block& block) {
  float values[kGroupValues] = {};
  std::ranges::copy(given, values);
  float peak = 0;
  for (int i = 0; i < kGroupValues; ++i) peak = std::max(peak, std::abs(values[i]));
  if (rounding == Rounding::kLengths) {
    float squares[2][2] = {};  // by the half of the group, and of the quad
    for (int i = 0; i < kGroupValues; ++i) squares[i / 16][i / 2 % 2] += values[i] * values[i];
    const float most = std::max({squares[0][0], squares[0][1], squares[1][0], squares[1][1]});
    peak = std::max(peak, std::sqrt(most) * (127 / (kLongestWeights - 1.5f)));
  }
  // One step up, so that the rounded scale still reaches the peak when it is subnormal.
  block.scale = float_to_half(peak / 127) + 1;
  const float inverse = 1 / half_to_float(block.scale);
  for (int i = 0; i < kGroupValues; ++i) {
    block.codes[i] =
        static_cast<int>(std::min(255.0f, std::max(1.0f, values[i] * inverse + 128.5f)));
  }
}

int span_words(int inputs) { return divide_up(inputs, kSpanValues) * kSpanWeightWords; }

void fill_part(const Machine& machine, const MatrixSource& source, const PackedPart& part) {
  const DTypeTraits& stored = traits(source.parts[0].dtype);
  const int width = part.quantized ? machine.kernels.block_width : machine.kernels.dense_width;
  const size_t count = static_cast<size_t>(source.taps) * source.inputs;
  RowReader reader(source, machine.pool.size(), width);
  const size_t row_bytes = reader.row_bytes();
  // Room for a row's spans, or for a tap that is being rounded to 16 bits.
  const size_t words = std::max(span_words(count), source.inputs + kMaxLanes);
  std::vector<float> buffers(machine.pool.size() * (count + words));

  machine.pool.run(part.panels, [&](int panel, int worker) {
    float* values = &buffers[worker * (count + words)];
    const int columns = std::min(width, part.outputs - panel * width);
    const std::byte* from = reader.read(worker, panel * width, columns);
    for (int column = 0; column < columns; ++column, from += row_bytes) {
      std::byte* at = part.data + panel * part.panel_bytes;
      Block block;
      if (stored.block_values > 1) {
        for (size_t offset = 0; offset < row_bytes; offset += stored.block_bytes) {
          unpack_block(stored.dtype, from + offset, block);
          at = pack_block(stored.dtype, block, at, column, width);
        }
        continue;
      }
      dequantize(stored.dtype, from, {values, count});
      if (!part.quantized && part.format == Dense::kSpans) {
        machine.kernels.stage_span_weights(values, count, values + count);
        pack_dense_row(Dense::kFloat, values + count, 1, span_words(count), at, column, width);
        continue;
      }
      if (!part.quantized && part.format == Dense::kShorts) {
        const int depth = short_words(source.inputs);
        for (int tap = 0; tap < source.taps; ++tap, at += 4 * depth * width) {
          machine.kernels.stage_shorts({}, values + tap * source.inputs, source.inputs,
                                       values + count);
          pack_dense_row(Dense::kFloat, values + count, 1, depth, at, column, width);
        }
        continue;
      }
      if (!part.quantized) {
        pack_dense_row(part.format, values, source.taps, source.inputs, at, column, width);
        continue;
      }
      for (size_t start = 0, size = 0; start < count; start += size) {
        size = std::min<size_t>(kGroupValues, source.inputs - start % source.inputs);  // of a tap
        round_to_bytes({values + start, size}, part.rounding, block);
        at = pack_block(part.dtype, block, at, column, width);
      }
    }
  });
  reader.check();
}

Rounding rounding_for(const Kernels& kernels, DType stored) {
  if (!kernels.short_sums) return Rounding::kGroups;
  if (!is_quantized(stored)) return Rounding::kLengths;
  if (is_k_quant(stored)) return Rounding::kSuperblocks;
  return stored == DType::kQ8_0 ? Rounding::kHeadroom : Rounding::kGroups;
}

}  // namespace

PackedPart plan_part(const Kernels& kernels, Precision precision, const MatrixSource& source) {
  const DType stored = source.parts[0].dtype;
  const int outputs = source.outputs();
  const bool fast = precision == Precision::kFast;
  PackedPart part = {.outputs = outputs};
  part.quantized = is_quantized(stored) || (fast && source.tolerance == Tolerance::kEightBits);
  if (part.quantized) {
    part.dtype = is_quantized(stored) ? stored : DType::kQ8_0;
    part.rounding = rounding_for(kernels, stored);
    const int groups = source.taps * divide_up(source.inputs, kGroupValues);
    const int headers = is_k_quant(part.dtype) ? groups / 8 : 0;
    const size_t width = kernels.block_width;
    part.panel_bytes = width * (groups * group_bytes(part.dtype) + headers * kSuperHeaderBytes);
    part.panels = divide_up(outputs, width);
    return part;
  }
  const bool narrow = fast && source.tolerance != Tolerance::kFloat;
  const bool bears_spans = source.tolerance == Tolerance::kCoarseEightBits ||
                           (source.tolerance == Tolerance::kFullBytes && !kernels.short_sums);
  const bool coarse = fast && bears_spans && source.taps == 1;
  const bool shorts = narrow && kernels.short_sums;
  part.format = coarse                            ? Dense::kSpans
                : shorts                          ? Dense::kShorts
                : narrow && kernels.has_pairs     ? Dense::kPairs
                : narrow || stored == DType::kF16 ? Dense::kHalf
                                                  : Dense::kFloat;
  const size_t tap_bytes = coarse                         ? 4 * span_words(source.inputs)
                           : shorts                       ? 4 * short_words(source.inputs)
                           : part.format == Dense::kPairs ? 4 * divide_up(source.inputs, 2)
                           : part.format == Dense::kHalf  ? 2 * source.inputs
                                                          : 4 * source.inputs;
  part.panel_bytes = tap_bytes * source.taps * kernels.dense_width;
  part.panels = divide_up(outputs, kernels.dense_width);
  return part;
}

Matrix pack(const Machine& machine, const MatrixSource& source, Arena& arena) {
  auto parts = std::make_shared<PackedParts>();
  for (const MatrixSource& run : source.split_by_type()) {
    PackedPart part = plan_part(machine.kernels, machine.precision, run);
    part.data = arena.bytes(part.bytes());
    fill_part(machine, run, part);
    parts->push_back(part);
  }
  return {source.outputs(), source.taps, source.inputs, parts};
}

}  // namespace omni::cpu
