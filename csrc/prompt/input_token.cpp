#include "prompt/input_token.h"

namespace omni {

std::vector<Picture> Media::Views::cut() const {
  if (!image.views) return cut_views(*image.picture, plan);
  OMNI_REQUIRE(std::ssize(*image.views) >= plan.view_count(), kModel,
               "a picture of this conversation was cut for another vision tower; resume it with "
               "the model that it was saved with");
  return {image.views->begin(), image.views->begin() + plan.view_count()};
}

}  // namespace omni
