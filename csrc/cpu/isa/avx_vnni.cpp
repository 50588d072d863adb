#include "cpu/kernels/table.h"

namespace omni::cpu {
extern const Kernels kAvxVnni = make_table("avx_vnni");
}
