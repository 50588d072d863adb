#include "session/types.h"

#include <algorithm>
#include <cmath>
#include <string_view>

namespace omni {
namespace {

template <typename T>
uint64_t digest_of(const std::vector<T>& values) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

}  // namespace

ImagePart::ImagePart(Picture given, std::optional<int> max_slices)
    : picture(std::make_shared<Picture>(std::move(given))),
      max_slices(max_slices),
      digest(digest_of(picture->rgb) + picture->size.width) {
  const auto [width, height] = picture->size;
  OMNI_REQUIRE(width > 0 && height > 0 && picture->rgb.size() == size_t{3} * width * height, kMedia,
               "a picture of ", width, " x ", height, " cannot have ", picture->rgb.size(),
               " bytes of RGB");
}

AudioPart::AudioPart(std::vector<float> given)
    : samples(std::make_shared<std::vector<float>>(std::move(given))), digest(digest_of(*samples)) {
  OMNI_REQUIRE(std::ranges::all_of(*samples, [](float x) { return std::isfinite(x); }), kMedia,
               "the sound has samples that are NaN or infinite; repair or drop them");
}

}  // namespace omni
