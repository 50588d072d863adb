// What this machine can do at best, measured, for a benchmark to compare with.
#pragma once

namespace omni::cpu {

// Per second. Without tuned kernels, only `read_bytes` is known and the others are 0.
struct Ceilings {
  double read_bytes = 0;
  double float_operations = 0, sixteen_bit_operations = 0, eight_bit_operations = 0;
};

Ceilings measure_ceilings(int threads);

}  // namespace omni::cpu
