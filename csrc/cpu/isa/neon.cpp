#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kNeon = make_table("neon");
}
