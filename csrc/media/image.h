// RGB pictures, and the views of one that the vision tower sees.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace omni {

struct Size {
  int width = 0;
  int height = 0;
  bool operator==(const Size&) const = default;
};

struct Picture {
  Size size;
  std::vector<uint8_t> rgb;  // [height, width, 3]
  bool operator==(const Picture&) const = default;
};

inline constexpr int64_t kMaxPixels = int64_t{1} << 28;
// A view is at least one patch across, so a very thin picture has more than the usual 1,024.
inline constexpr int kMaxViewPatches = 16384;

// These throw Fault::kMedia for a size that is empty or too large, or bytes that do not fit it.
void check_size(Size size);
void check_picture(const Picture& picture);

Picture blank_picture(Size size, uint8_t grey);

// Pillow's bicubic, to the bit.
Picture resize(const Picture& picture, Size size);

struct SliceRule {
  int side = 448;  // a view has about side * side pixels
  int patch = 14;
  int max_slices = 9;
};

struct SlicePlan {
  Size overview;
  Size slice;       // zero without a grid
  int columns = 0;  // zero when the overview is the only view
  int rows = 0;

  int view_count() const { return 1 + columns * rows; }
};

SlicePlan plan_slices(Size size, const SliceRule& rule);
// The overview, then the slices row by row.
std::vector<Picture> cut_views(const Picture& picture, const SlicePlan& plan);

// [patches, 3 * patch * patch] in -1..1: patches in row-major order, each as channel, y, x.
// Pixels past the last whole patch are left out, as a strided convolution leaves them.
size_t patch_values(Size size, int patch);
void flatten_patches(const Picture& view, int patch, std::span<float> patches);
// Which of the position table's `buckets` rows or columns patch `index` of `count` takes.
int position_bucket(int index, int count, int buckets);

// Several frames of one second as one picture.
Picture stack_pictures(std::span<const Picture> pictures);

}  // namespace omni
