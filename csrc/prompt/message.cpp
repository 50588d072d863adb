#include "prompt/message.h"

#include <algorithm>
#include <cmath>

#include "base/digest.h"
#include "prompt/input_token.h"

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

ImagePart ImagePart::of_size(Size size, std::optional<int> max_slices) {
  ImagePart part(blank_picture({1, 1}, 0), max_slices);
  part.picture = std::make_shared<Picture>(Picture{size});
  return part;
}

void ImagePart::shrink(const SlicePlan& plan) {
  const auto area = [](Size size) { return int64_t{size.width} * size.height; };
  const int64_t kept = area(plan.overview) + (plan.view_count() - 1) * area(plan.slice);
  if (views || kept >= area(picture->size)) return;
  views = std::make_shared<std::vector<Picture>>(cut_views(*picture, plan));
  picture = std::make_shared<Picture>(Picture{picture->size});
}

AudioPart AudioPart::of_size(size_t count) {
  AudioPart part(std::vector<float>{});
  part.count = count;
  return part;
}

AudioPart::AudioPart(std::vector<float> given)
    : samples(std::make_shared<std::vector<float>>(std::move(given))),
      count(samples->size()),
      digest(omni::digest(std::as_bytes(std::span(*samples)))) {
  OMNI_REQUIRE(std::ranges::all_of(*samples, [](float x) { return std::isfinite(x); }), kMedia,
               "the sound has samples that are NaN or infinite; repair or drop them");
}

EncodedPart::EncodedPart(std::vector<float> values, const Shape& shape)
    : shape(shape),
      token_count(values.size() / std::max(shape.width, 1)),
      digest(omni::digest(std::as_bytes(std::span(values)))) {
  const auto [width, views, columns, samples] = shape;
  OMNI_REQUIRE(width > 0 && values.size() % width == 0 && views >= 0 && samples >= 0 &&
                   (is_sound() || (token_count > 0 && token_count % views == 0)),
               kMedia, "the encoded media has no whole tokens; use what Model.encode returned");
  OMNI_REQUIRE(views <= 1 ? columns == 0 : columns > 0 && (views - 1) % columns == 0, kMedia, views,
               " views are not an overview and a grid of ", columns,
               " columns; use what Model.encode returned");
  OMNI_REQUIRE(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }), kMedia,
               "the encoded media has values that are NaN or infinite; encode it again");
  source = std::make_shared<Media>(Media{{}, std::move(values)});
}

}  // namespace omni
