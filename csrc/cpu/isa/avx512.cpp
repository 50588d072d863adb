#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kAvx512 = make_table("avx512");
}
