#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kAvx512Bf16 = make_table("avx512_bf16");
}
