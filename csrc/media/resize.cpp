// Pillow's bicubic resize: a horizontal pass, 8-bit pixels, then a vertical pass.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "media/image.h"

namespace omni {
namespace {

constexpr int kWeightBits = 22;
constexpr int kStripRows = 32;
constexpr int kLanes = 3 * kStripRows;

// The fixed-point weights of one pass.
struct Filter {
  struct Taps {
    int first;      // the first source index
    int count;      // how many follow
    size_t offset;  // into `weights`
  };
  std::vector<Taps> taps;  // one for each output index
  std::vector<int32_t> weights;
};

double cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

Filter make_filter(int in, int out) {
  const double scale = static_cast<double>(in) / out;
  const double stretch = std::max(scale, 1.0);
  Filter filter;
  std::vector<double> raw;
  for (int index = 0; index < out; ++index) {
    const double centre = (index + 0.5) * scale;
    const int first = static_cast<int>(std::max(centre - 2 * stretch + 0.5, 0.0));
    const int end = static_cast<int>(std::min<double>(centre + 2 * stretch + 0.5, in));
    raw.clear();
    double sum = 0;
    for (int i = first; i < end; ++i) {
      sum += raw.emplace_back(cubic((i - centre + 0.5) * (1 / stretch)));
    }
    filter.taps.push_back({first, end - first, filter.weights.size()});
    for (double weight : raw) {
      const double scaled = weight / sum * (1 << kWeightBits);
      filter.weights.push_back(static_cast<int32_t>(scaled + std::copysign(0.5, scaled)));
    }
  }
  return filter;
}

// Blends `lanes` (at most kLanes) bytes of lines that are `stride` apart.
[[gnu::always_inline]] inline void blend(const uint8_t* source, size_t stride,
                                         const int32_t* weights, int count, size_t lanes,
                                         uint8_t* out) {
  int32_t sums[kLanes];
  std::fill_n(sums, kLanes, 1 << (kWeightBits - 1));
  for (int tap = 0; tap < count; ++tap, source += stride) {
    for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += weights[tap] * source[lane];
  }
  for (size_t lane = 0; lane < lanes; ++lane) {
    out[lane] = static_cast<uint8_t>(std::clamp(sums[lane] >> kWeightBits, 0, 255));
  }
}

// source: [in, line_bytes], out: [filter.taps.size(), line_bytes].
[[gnu::always_inline]] inline void filter_lines_portable(const Filter& filter,
                                                         const uint8_t* source, size_t line_bytes,
                                                         uint8_t* out) {
  for (const Filter::Taps& taps : filter.taps) {
    const uint8_t* first = source + taps.first * line_bytes;
    const int32_t* weights = filter.weights.data() + taps.offset;
    size_t at = 0;
    for (; at + kLanes <= line_bytes; at += kLanes) {
      blend(first + at, line_bytes, weights, taps.count, kLanes, out + at);
    }
    if (at < line_bytes) {
      blend(first + at, line_bytes, weights, taps.count, line_bytes - at, out + at);
    }
    out += line_bytes;
  }
}

#if defined(__x86_64__)
// The x86-64 baseline has no 32-bit vector multiply. The arithmetic is integer, so both agree.
[[gnu::target("avx2")]] void filter_lines_avx2(const Filter& filter, const uint8_t* source,
                                               size_t line_bytes, uint8_t* out) {
  filter_lines_portable(filter, source, line_bytes, out);
}
#endif

void filter_lines(const Filter& filter, const uint8_t* source, size_t line_bytes, uint8_t* out) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return filter_lines_avx2(filter, source, line_bytes, out);
#endif
  filter_lines_portable(filter, source, line_bytes, out);
}

// source: [rows, columns, 3], out: [columns, rows, 3].
void transpose(const uint8_t* source, size_t rows, size_t columns, uint8_t* out) {
  for (size_t column = 0; column < columns; ++column) {
    const uint8_t* pixel = source + 3 * column;
    // A pixel moves as four bytes, one instruction; the next move overwrites the surplus.
    for (size_t row = 1; row < rows; ++row, pixel += 3 * columns, out += 3) {
      std::memcpy(out, pixel, 4);
    }
    std::memcpy(out, pixel, 3);
    out += 3;
  }
}

// Strips of rows are turned on their side, so that this pass too blends whole lines.
Picture resize_width(const Picture& picture, int width) {
  const size_t in = picture.size.width, out = width, height = picture.size.height;
  const Filter filter = make_filter(picture.size.width, width);
  Picture result = blank_picture({width, picture.size.height}, 0);
  const size_t strip_rows = std::min<size_t>(kStripRows, height);
  std::vector<uint8_t> before(3 * strip_rows * in), after(3 * strip_rows * out);
  for (size_t top = 0; top < height; top += strip_rows) {
    const size_t rows = std::min(strip_rows, height - top);
    transpose(&picture.rgb[3 * top * in], rows, in, before.data());
    filter_lines(filter, before.data(), 3 * rows, after.data());
    transpose(after.data(), out, rows, &result.rgb[3 * top * out]);
  }
  return result;
}

Picture resize_height(const Picture& picture, int height) {
  Picture result = blank_picture({picture.size.width, height}, 0);
  filter_lines(make_filter(picture.size.height, height), picture.rgb.data(),
               size_t{3} * picture.size.width, result.rgb.data());
  return result;
}

}  // namespace

Picture resize(const Picture& picture, Size size) {
  check_picture(picture);
  check_size(size);
  if (size == picture.size) return picture;
  if (size.height == picture.size.height) return resize_width(picture, size.width);
  if (size.width == picture.size.width) return resize_height(picture, size.height);
  return resize_height(resize_width(picture, size.width), size.height);
}

}  // namespace omni
