#include "cpu/kernels/amx.h"

#include "cpu/kernels/tiles.h"

namespace omni::cpu {

extern const Kernels kAvx512Bf16;

// A function, so that none of this file's instructions runs on a CPU that lacks them.
const Kernels& amx_kernels() {
  static const Kernels table = with_tiles<kAvx512Bf16>("amx");
  return table;
}

}  // namespace omni::cpu
