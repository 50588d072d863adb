#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kNeonDot = make_table("neon_dot");
}
