// The size of a stack of frames, without making it.
#pragma once

#include "media/image.h"

namespace omni {

// What stack_pictures would give. Only the pictures' sizes are read.
Size stack_size(std::span<const Picture> pictures);

}  // namespace omni
