// Chooses the backend.
#pragma once

#include "ops/backend.h"

namespace omni {

// `device` is "auto", "cpu", "cuda" or "cuda:N". With 0 threads, the CPU takes all that it may.
std::unique_ptr<Backend> open_device(std::string_view device, Precision precision, int threads);

}  // namespace omni
