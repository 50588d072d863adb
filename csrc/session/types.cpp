#include "session/types.h"

#include <algorithm>
#include <cmath>

#include "base/digest.h"

namespace omni {

ImagePart::ImagePart(Picture given, std::optional<int> max_slices)
    : picture(std::make_shared<Picture>(std::move(given))),
      max_slices(max_slices),
      digest(omni::digest(std::as_bytes(std::span(picture->rgb)), picture->size.width)) {
  const auto [width, height] = picture->size;
  OMNI_REQUIRE(width > 0 && height > 0 && picture->rgb.size() == size_t{3} * width * height, kMedia,
               "a picture of ", width, " x ", height, " cannot have ", picture->rgb.size(),
               " bytes of RGB");
}

AudioPart::AudioPart(std::vector<float> given)
    : samples(std::make_shared<std::vector<float>>(std::move(given))),
      digest(omni::digest(std::as_bytes(std::span(*samples)))) {
  OMNI_REQUIRE(std::ranges::all_of(*samples, [](float x) { return std::isfinite(x); }), kMedia,
               "the sound has samples that are NaN or infinite; repair or drop them");
}

}  // namespace omni
