// Holds every kernel against the scalar ops, on small inputs.
#pragma once

#include "cuda/host/backend.h"

namespace omni::cuda {

// Throws Fault::kDevice, naming the first op that is wrong. Nothing else may be using `gpu`.
void self_check(Gpu& gpu);
// The same, unless that card has passed in this process. Returns whether it replayed a graph.
bool check_once(Gpu& gpu);

}  // namespace omni::cuda
