// Times every op that any CPU stream of this process runs, between `start` and `stop`.
#pragma once

#include <string>
#include <vector>

#include "base/function_ref.h"
#include "ops/op.h"

namespace omni::cpu::profiler {

struct Record {
  std::string op, shape;
  double start, seconds;
  double operations;  // of a product: two for each multiplication
};

void start();
std::vector<Record> stop();

// Calls `run`, and records it if the profiler is on.
void time(const Op& op, FunctionRef<void()> run);

}  // namespace omni::cpu::profiler
