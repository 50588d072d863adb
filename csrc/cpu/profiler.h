// Times every op that any CPU stream of this process runs, between `start` and `stop`.
#pragma once

#include <string>
#include <vector>

#include "base/function_ref.h"
#include "cpu/machine.h"

namespace omni::cpu::profiler {

struct Record {
  std::string stage, op, shape;
  double start, seconds;
  double operations;  // of a product: two for each multiplication
  double bytes;       // of the weights or the cache that it reads
  int bits;           // of its factors
};

// Names the stage of the ops that this thread runs during its life.
class Label {
 public:
  explicit Label(const char* stage);
  Label(const Label&) = delete;
  ~Label();
};

// This thread's label, which is empty outside a step.
const char* stage();

void start();
std::vector<Record> stop();

// Calls `run`, and records it if the profiler is on. `machine` is null for the scalar ops.
void time(const Machine* machine, const Op& op, FunctionRef<void()> run);

}  // namespace omni::cpu::profiler
