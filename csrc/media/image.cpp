#include "media/image.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "media/stack.h"

namespace omni {
namespace {

constexpr int kStackGap = 6;

struct Point {
  int x = 0;
  int y = 0;
};

Size checked_size(int64_t width, int64_t height) {
  OMNI_REQUIRE(width > 0 && height > 0, kMedia, "a picture of ", width, " x ", height,
               " pixels is empty");
  OMNI_REQUIRE(width <= kMaxPixels / height, kMedia, "a picture of ", width, " x ", height,
               " pixels is over the limit of ", kMaxPixels, " pixels; scale it down");
  return {static_cast<int>(width), static_cast<int>(height)};
}

// Halves go to the even neighbour, as in Python.
int64_t round_even(double value) { return std::llrint(value); }

int64_t snap(double length, int multiple) {
  return multiple * std::max<int64_t>(1, round_even(length / multiple));
}

// About side * side pixels of this aspect ratio, in whole patches.
Size fit(double width, double height, const SliceRule& rule) {
  const double ratio = width / height;
  const double fitted_height = std::trunc(rule.side / std::sqrt(ratio));
  const double fitted_width = std::trunc(fitted_height * ratio);
  const Size size = checked_size(snap(fitted_width, rule.patch), snap(fitted_height, rule.patch));
  const int patches = size.width / rule.patch * (size.height / rule.patch);
  OMNI_REQUIRE(patches <= kMaxViewPatches, kMedia, "the picture is too thin: it takes ", patches,
               " patches and the limit is ", kMaxViewPatches, "; crop it");
  return size;
}

void copy_region(const Picture& source, Point from, Size size, Picture& target, Point to) {
  const auto offset = [](const Picture& picture, Point corner, size_t row) {
    return 3 * ((corner.y + row) * picture.size.width + corner.x);
  };
  for (int row = 0; row < size.height; ++row) {
    std::memcpy(&target.rgb[offset(target, to, row)], &source.rgb[offset(source, from, row)],
                size_t{3} * size.width);
  }
}

double aspect(Size size) { return static_cast<double>(size.width) / size.height; }

// `count` cells in a line, with gaps between them.
int64_t stack_length(int64_t count, int cell) { return count * cell + (count - 1) * kStackGap; }

Size stack_cell(std::span<const Picture> pictures) {
  OMNI_CHECK(!pictures.empty(), "a stack needs at least one picture");
  Size cell;
  for (const Picture& picture : pictures)
    cell = {std::max(cell.width, picture.size.width), std::max(cell.height, picture.size.height)};
  return cell;
}

int stack_columns(std::span<const Picture> pictures, Size cell) {
  const int count = static_cast<int>(pictures.size());
  if (count == 4) return 2;
  if (count != 2 && count != 3) return count;
  const double as_row = std::abs(1.0 * stack_length(count, cell.width) / cell.height - 1);
  const double as_column = std::abs(1.0 * cell.width / stack_length(count, cell.height) - 1);
  if (as_row != as_column) return as_row < as_column ? count : 1;
  return count == 2 && (aspect(pictures[0].size) + aspect(pictures[1].size)) / 2 < 1 ? 1 : count;
}

// Scaled to fit and centred on white.
Picture letterbox(const Picture& picture, Size cell) {
  const double scale =
      std::min(1.0 * cell.width / picture.size.width, 1.0 * cell.height / picture.size.height);
  const Size size =
      checked_size(round_even(picture.size.width * scale), round_even(picture.size.height * scale));
  Picture boxed = blank_picture(cell, 255);
  copy_region(resize(picture, size), {}, size, boxed,
              {(cell.width - size.width) / 2, (cell.height - size.height) / 2});
  return boxed;
}

}  // namespace

void check_size(Size size) { checked_size(size.width, size.height); }

void check_picture(const Picture& picture) {
  const auto [width, height] = picture.size;
  check_size(picture.size);
  OMNI_REQUIRE(picture.rgb.size() == size_t{3} * width * height, kMedia, "a picture of ", width,
               " x ", height, " pixels has ", picture.rgb.size(), " bytes; pass packed 8-bit RGB");
}

Picture blank_picture(Size size, uint8_t grey) {
  check_size(size);
  return {size, std::vector<uint8_t>(size_t{3} * size.width * size.height, grey)};
}

SlicePlan plan_slices(Size size, const SliceRule& rule) {
  check_size(size);
  OMNI_CHECK(rule.max_slices >= 1, "max_slices must be at least 1, not ", rule.max_slices);
  OMNI_REQUIRE(rule.patch >= 1 && rule.side >= rule.patch, kModel, "views of ", rule.side,
               " pixels cannot hold patches of ", rule.patch, "; convert the model again");

  SlicePlan plan{.overview = fit(size.width, size.height, rule)};
  const double views = 1.0 * size.width * size.height / (1.0 * rule.side * rule.side);
  const int wanted = std::min(static_cast<int>(std::ceil(views)), rule.max_slices);
  if (wanted <= 1) return plan;

  double least_error = std::numeric_limits<double>::infinity();
  for (int count = std::max(wanted - 1, 2); count <= std::min(wanted + 1, rule.max_slices);
       ++count) {
    for (int columns = 1; columns <= count; ++columns) {
      if (count % columns != 0) continue;
      const int rows = count / columns;
      const double error = std::abs(std::log(aspect(size)) - std::log(aspect({columns, rows})));
      if (error >= least_error) continue;
      least_error = error;
      plan.columns = columns;
      plan.rows = rows;
    }
  }
  plan.slice = fit(1.0 * snap(size.width, plan.columns) / plan.columns,
                   1.0 * snap(size.height, plan.rows) / plan.rows, rule);
  return plan;
}

std::vector<Picture> cut_views(const Picture& picture, const SlicePlan& plan) {
  std::vector<Picture> views;
  views.push_back(resize(picture, plan.overview));
  if (plan.columns == 0) return views;

  const Picture grid = resize(picture, checked_size(int64_t{plan.columns} * plan.slice.width,
                                                    int64_t{plan.rows} * plan.slice.height));
  for (int row = 0; row < plan.rows; ++row) {
    for (int column = 0; column < plan.columns; ++column) {
      views.push_back(blank_picture(plan.slice, 0));
      copy_region(grid, {column * plan.slice.width, row * plan.slice.height}, plan.slice,
                  views.back(), {});
    }
  }
  return views;
}

size_t patch_values(Size size, int patch) {
  OMNI_CHECK(patch >= 1, "a patch cannot be ", patch, " pixels wide");
  return size_t{3} * (size.width / patch * patch) * (size.height / patch * patch);
}

void flatten_patches(const Picture& view, int patch, std::span<float> patches) {
  check_picture(view);
  float levels[256];
  for (int level = 0; level < 256; ++level) levels[level] = (level / 255.0f - 0.5f) / 0.5f;

  const size_t rows = view.size.height / patch, columns = view.size.width / patch;
  float* out = patches.data();
  for (size_t index = 0; index < rows * columns; ++index) {
    const size_t top = index / columns * patch, left = index % columns * patch;
    for (int channel = 0; channel < 3; ++channel) {
      for (int y = 0; y < patch; ++y) {
        const uint8_t* line = &view.rgb[3 * ((top + y) * view.size.width + left) + channel];
        for (int x = 0; x < patch; ++x) *out++ = levels[line[3 * x]];
      }
    }
  }
}

// Nearly buckets * index / count. The reference takes its fractions from a float32 `arange`, which
// is filled 16 values at a time in vectors of 8, and that rounding moves some patches one down.
int position_bucket(int index, int count, int buckets) {
  const auto to_float = [](double value) -> double { return static_cast<float>(value); };
  const double step = to_float(1.0 / count);
  const int lane = index % 8;
  const double fraction = index < count / 16 * 16
                              ? to_float(to_float(step * (index - lane)) + step * lane)
                              : to_float(step * index);
  int bucket = 0;
  while (bucket + 1 < buckets && to_float((bucket + 1.0) / buckets) <= fraction) ++bucket;
  return bucket;
}

Size stack_size(std::span<const Picture> pictures) {
  const Size cell = stack_cell(pictures);
  const int columns = stack_columns(pictures, cell);
  return checked_size(stack_length(columns, cell.width),
                      stack_length(std::ssize(pictures) / columns, cell.height));
}

Picture stack_pictures(std::span<const Picture> pictures) {
  for (const Picture& picture : pictures) check_picture(picture);
  const Size cell = stack_cell(pictures);
  const int count = static_cast<int>(pictures.size());
  const int columns = stack_columns(pictures, cell);
  Picture stack = blank_picture(stack_size(pictures), 0);
  for (int index = 0; index < count; ++index) {
    const Point corner{index % columns * (cell.width + kStackGap),
                       index / columns * (cell.height + kStackGap)};
    copy_region(letterbox(pictures[index], cell), {}, cell, stack, corner);
  }
  return stack;
}

}  // namespace omni
