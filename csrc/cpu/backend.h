// The CPU backend.
#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace omni::cpu {

struct Kernels;

struct Options {
  Precision precision = Precision::kFast;
  int threads = 0;                   // 0: as many as affinity and the container's quota allow
  std::string isa;                   // empty: OMNI_CPP_ISA, or else the best that this CPU runs
  const Kernels* kernels = nullptr;  // the caller's own, in place of an instruction set
};

std::unique_ptr<Backend> make_backend(const Options& options);
// It runs nothing, and only counts the memory that the other would take.
std::unique_ptr<Backend> make_stand_in(Precision precision);

}  // namespace omni::cpu
