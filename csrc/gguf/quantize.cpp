// Each format stores a group of values as small integers times a scale, some with an offset. The
// encoders try several scales for a group, refine each by least squares and keep the best. The
// K formats then store those scales as integers too, under one F16 step for 256 values.
#include "gguf/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace omni {
namespace {

// Four floats: the widest vector that every x86-64 and Arm processor has.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;

Lanes load(const float* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof lanes);
  return lanes;
}

float total(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

constexpr float kLargestHalf = 65504;
// Below this a scale counts as zero, so that its inverse stays finite.
constexpr float kTinyScale = 1e-30f;

float inverse(float scale) { return std::abs(scale) < kTinyScale ? 0 : 1 / scale; }

float round_to_half(float value) {
  return half_to_float(float_to_half(std::clamp(value, -kLargestHalf, kLargestHalf)));
}

// The integers that a format can store.
struct Levels {
  float lowest;
  float highest;

  template <typename Number>
  Number nearest(Number value) const {
    constexpr float kRounder = 0x1.8p23f;  // a sum of this size has no bits for a fraction
    value = value > lowest ? value : lowest;
    value = value < highest ? value : highest;
    return (value + kRounder) - kRounder;
  }
};

// Level q stands for scale * q + offset.
struct Line {
  float scale = 0;
  float offset = 0;
};

// Weighted sums over a group's values x and their levels q. They give the error of any line
// through those levels, and the best such line, without another pass.
struct Sums {
  double w = 0, x = 0, xx = 0, q = 0, qq = 0, qx = 0;

  double error(Line line) const {
    const double s = line.scale, o = line.offset;
    return xx + s * (s * qq - 2 * qx) + o * (o * w + 2 * (s * q - x));
  }

  Line best_through_zero() const { return {qq > 0 ? static_cast<float>(qx / qq) : 0}; }

  Line best() const {
    const double spread = w * qq - q * q;
    const double scale = spread > 1e-4 * w * qq ? (w * qx - q * x) / spread : 0;
    return {static_cast<float>(scale), static_cast<float>((x - scale * q) / w)};
  }
};

struct Choice {
  Line line;
  double error = INFINITY;

  bool offer(Line other, double other_error) {
    if (!(other_error < error)) return false;
    *this = {other, other_error};
    return true;
  }
};

enum class Offset { kNone, kAny, kNotPositive };

// N values that share a line.
template <int N>
class Group {
 public:
  Group() = default;

  Group(const float* values, Levels levels) : values_(values), levels_(levels) {
    const auto [smallest, largest] = std::minmax_element(values, values + N);
    smallest_ = *smallest;
    largest_ = *largest;
    // Large weights matter more to a network than their squared error says, and a plain
    // least-squares fit would clip them. So an error counts in proportion to rms + |x|.
    float squares = 0;
    for (int i = 0; i < N; ++i) squares += values[i] * values[i];
    const float inverse_rms = inverse(std::sqrt(squares / N));
    for (int i = 0; i < N; ++i) {
      weights_[i] = 1 + std::abs(values[i]) * inverse_rms;
      fixed_.w += weights_[i];
      fixed_.x += weights_[i] * values[i];
      fixed_.xx += weights_[i] * values[i] * values[i];
    }
  }

  // The sums when every value takes its nearest level on `line`.
  Sums measure(Line line) const {
    const float inverse_scale = inverse(line.scale);
    Lanes q = {}, qq = {}, qx = {};
    for (int i = 0; i < N; i += kLanes) {
      const Lanes x = load(values_ + i);
      const Lanes level = levels_.nearest((x - line.offset) * inverse_scale);
      const Lanes weighted = load(&weights_[i]) * level;
      q += weighted;
      qq += weighted * level;
      qx += weighted * x;
    }
    return {fixed_.w, fixed_.x, fixed_.xx, total(q), total(qq), total(qx)};
  }

  double error(Line line) const { return measure(line).error(line); }

  // For levels around zero. The value of largest size goes near the lowest level, which has no
  // positive twin; the scale's sign makes that possible.
  Line fit_scale() const {
    const float peak = -smallest_ > largest_ ? smallest_ : largest_;
    // With many levels, the gain lies in finding a grid that happens to suit the values.
    const float stride = std::max(0.2f, levels_.lowest / -100);
    Choice choice;
    for (int step = -7; step <= 4; ++step) {
      const Sums sums = measure({peak / (levels_.lowest - step * stride)});
      const Line line = sums.best_through_zero();
      choice.offer(line, sums.error(line));
    }
    return choice.line;
  }

  // For levels from zero up. Tries ranges whose two ends lie a little inside and outside the data.
  Line fit_line(Offset offset) const {
    const float low = offset == Offset::kNotPositive ? std::min(smallest_, 0.0f) : smallest_;
    const float unit = (largest_ - low) / levels_.highest;
    Choice choice;
    const auto refine = [&](Line start) {
      const Sums sums = measure(start);
      Line line = sums.best();
      if (offset == Offset::kNotPositive && line.offset > 0) line = sums.best_through_zero();
      choice.offer(line, sums.error(line));
    };
    constexpr float kInsets[] = {-0.45f, -0.15f, 0.1f, 0.4f};  // in levels
    for (const float bottom : kInsets) {
      for (const float top : kInsets) {
        refine({unit * (1 - (bottom + top) / levels_.highest), low + unit * bottom});
      }
    }
    refine(choice.line);
    return choice.line;
  }

  // Writes each value's level on `line`, counted from the lowest.
  void assign(Line line, uint8_t* codes) const {
    const float inverse_scale = inverse(line.scale);
    for (int i = 0; i < N; ++i) {
      const float level = levels_.nearest((values_[i] - line.offset) * inverse_scale);
      codes[i] = static_cast<uint8_t>(level - levels_.lowest);
    }
  }

 private:
  const float* values_ = nullptr;
  Levels levels_ = {};
  float smallest_ = 0;
  float largest_ = 0;
  std::array<float, N> weights_ = {};
  Sums fixed_;
};

// Appends little-endian fields to a block.
class Output {
 public:
  explicit Output(std::byte* next) : next_(next) {}

  void byte(unsigned value) { *next_++ = static_cast<std::byte>(value); }
  void word(unsigned value) {
    byte(value);
    byte(value >> 8);
  }
  void half(float value) { word(float_to_half(value)); }
  // `count` bytes, with the low four bits of codes[i] below those of codes[count + i].
  void nibbles(const uint8_t* codes, int count) {
    for (int i = 0; i < count; ++i) byte((codes[i] & 15) | (codes[count + i] & 15) << 4);
  }

 private:
  std::byte* next_;
};

// The smallest F16 step with which `count` steps reach `extent`. Rounding to nearest could fall far
// short among the subnormals, where the steps of real weights often lie.
float covering_step(float extent, float count) {
  const float exact = std::min(std::abs(extent / count), kLargestHalf);
  const uint16_t bits = float_to_half(exact);
  return std::copysign(half_to_float(bits + (half_to_float(bits) < exact)), extent / count);
}

// With 255 levels a search gains next to nothing.
void encode_q8_0(const float* values, Output& out) {
  float peak = 0;
  for (int i = 0; i < 32; ++i) peak = std::max(peak, std::abs(values[i]));
  const float scale = covering_step(peak, 127);
  const float inverse_scale = inverse(scale);
  out.half(scale);
  for (int i = 0; i < 32; ++i) {
    out.byte(static_cast<int>(Levels{-127, 127}.nearest(values[i] * inverse_scale)));
  }
}

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int kBits, Offset kOffset>
void encode_small_block(const float* values, Output& out) {
  constexpr float kCount = 1 << kBits;
  constexpr bool kCentred = kOffset == Offset::kNone;
  const Group<32> group(values,
                        kCentred ? Levels{-kCount / 2, kCount / 2 - 1} : Levels{0, kCount - 1});
  const Line exact = kCentred ? group.fit_scale() : group.fit_line(kOffset);
  const Line line = {round_to_half(exact.scale), round_to_half(exact.offset)};
  uint8_t codes[32];
  group.assign(line, codes);

  out.half(line.scale);
  if (!kCentred) out.half(line.offset);
  if (kBits == 5) {
    uint32_t high = 0;
    for (int i = 0; i < 32; ++i) high |= static_cast<uint32_t>(codes[i] >> 4) << i;
    out.word(high);
    out.word(high >> 16);
  }
  out.nibbles(codes, 16);
}

// Q4_K and Q5_K: eight groups, each with a 6-bit scale and a 6-bit offset that is subtracted.
template <int kBits>
void encode_k_block(const float* values, Output& out) {
  constexpr Levels kSixBits = {0, 63};
  std::array<Group<32>, 8> groups;
  std::array<Line, 8> exact;
  Line extent;
  for (int j = 0; j < 8; ++j) {
    groups[j] = Group<32>(values + 32 * j, {0, (1 << kBits) - 1});
    exact[j] = groups[j].fit_line(Offset::kNotPositive);
    extent = {std::max(extent.scale, exact[j].scale), std::max(extent.offset, -exact[j].offset)};
  }
  const float scale_step = covering_step(extent.scale, 63);
  const float offset_step = covering_step(extent.offset, 63);

  uint8_t scales[8] = {}, offsets[8] = {}, codes[256];
  for (int j = 0; j < 8; ++j) {
    // The two roundings interact, so all four neighbouring pairs are tried.
    Choice choice;
    for (const float scale_side : {-0.5f, 0.5f}) {
      for (const float offset_side : {-0.5f, 0.5f}) {
        const float scale = kSixBits.nearest(exact[j].scale * inverse(scale_step) + scale_side);
        const float offset = kSixBits.nearest(offset_side - exact[j].offset * inverse(offset_step));
        const Line line = {scale_step * scale, -offset_step * offset};
        if (choice.offer(line, groups[j].error(line))) {
          scales[j] = static_cast<uint8_t>(scale);
          offsets[j] = static_cast<uint8_t>(offset);
        }
      }
    }
    groups[j].assign(choice.line, codes + 32 * j);
  }

  out.half(scale_step);
  out.half(offset_step);
  for (int j = 0; j < 4; ++j) out.byte(scales[j] | (scales[j + 4] >> 4) << 6);
  for (int j = 0; j < 4; ++j) out.byte(offsets[j] | (offsets[j + 4] >> 4) << 6);
  for (int j = 4; j < 8; ++j) out.byte((scales[j] & 15) | (offsets[j] & 15) << 4);
  if (kBits == 5) {
    for (int i = 0; i < 32; ++i) {
      unsigned high = 0;
      for (int j = 0; j < 8; ++j) high |= (codes[32 * j + i] >> 4) << j;
      out.byte(high);
    }
  }
  for (int j = 0; j < 8; j += 2) out.nibbles(codes + 32 * j, 32);
}

// Sixteen groups, each with a signed 8-bit scale.
void encode_q6_k(const float* values, Output& out) {
  constexpr Levels kEightBits = {-128, 127};
  std::array<Group<16>, 16> groups;
  std::array<float, 16> exact;
  float extent = 0;
  for (int j = 0; j < 16; ++j) {
    groups[j] = Group<16>(values + 16 * j, {-32, 31});
    exact[j] = groups[j].fit_scale().scale;
    if (std::abs(exact[j]) > std::abs(extent)) extent = exact[j];
  }
  const float step = covering_step(extent, kEightBits.lowest);

  int scales[16] = {};
  uint8_t codes[256];
  for (int j = 0; j < 16; ++j) {
    Choice choice;
    for (const float side : {-0.5f, 0.5f}) {
      const float scale = kEightBits.nearest(exact[j] * inverse(step) + side);
      const Line line = {step * scale};
      if (choice.offer(line, groups[j].error(line))) scales[j] = static_cast<int>(scale);
    }
    groups[j].assign(choice.line, codes + 16 * j);
  }

  for (int start : {0, 128}) out.nibbles(codes + start, 64);
  for (int start : {0, 128}) {
    for (int i = 0; i < 32; ++i) {
      unsigned high = 0;
      for (int run = 0; run < 4; ++run) high |= (codes[start + 32 * run + i] >> 4) << 2 * run;
      out.byte(high);
    }
  }
  for (int scale : scales) out.byte(scale);
  out.half(step);
}

void encode_f32(const float* value, Output& out) {
  const uint32_t bits = std::bit_cast<uint32_t>(*value);
  out.word(bits);
  out.word(bits >> 16);
}

void encode_f16(const float* value, Output& out) { out.half(*value); }

void encode_bf16(const float* value, Output& out) { out.word(float_to_bfloat(*value)); }

template <void kEncode(const float*, Output&)>
void encode_blocks(std::span<const float> values, size_t block_values, std::byte* blocks) {
  Output out(blocks);
  for (size_t i = 0; i < values.size(); i += block_values) kEncode(&values[i], out);
}

}  // namespace

void quantize(DType dtype, std::span<const float> values, std::byte* blocks) {
  const DTypeTraits& type = traits(dtype);
  const size_t block = type.block_values;
  OMNI_CHECK(values.size() % block == 0, "quantize: ", values.size(), " values are not whole ",
             type.name, " blocks of ", block);
  if (is_quantized(dtype)) {
    for (const float value : values) {
      OMNI_CHECK(std::abs(value) <= kLargestHalf, "quantize: ", type.name,
                 " takes values within the range of F16, got ", value);
    }
  }
  switch (dtype) {
    case DType::kF32:
      return encode_blocks<encode_f32>(values, block, blocks);
    case DType::kF16:
      return encode_blocks<encode_f16>(values, block, blocks);
    case DType::kBF16:
      return encode_blocks<encode_bf16>(values, block, blocks);
    case DType::kQ8_0:
      return encode_blocks<encode_q8_0>(values, block, blocks);
    case DType::kQ4_0:
      return encode_blocks<encode_small_block<4, Offset::kNone>>(values, block, blocks);
    case DType::kQ4_1:
      return encode_blocks<encode_small_block<4, Offset::kAny>>(values, block, blocks);
    case DType::kQ5_0:
      return encode_blocks<encode_small_block<5, Offset::kNone>>(values, block, blocks);
    case DType::kQ5_1:
      return encode_blocks<encode_small_block<5, Offset::kAny>>(values, block, blocks);
    case DType::kQ4_K:
      return encode_blocks<encode_k_block<4>>(values, block, blocks);
    case DType::kQ5_K:
      return encode_blocks<encode_k_block<5>>(values, block, blocks);
    case DType::kQ6_K:
      return encode_blocks<encode_q6_k>(values, block, blocks);
  }
}

}  // namespace omni
