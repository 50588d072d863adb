#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kAvx2 = make_table("avx2");
}
