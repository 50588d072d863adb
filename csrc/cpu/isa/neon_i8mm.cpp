#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kNeonI8mm = make_table("neon_i8mm");
}
