// The kernels for AVX-512 and for AMX, on emulated instructions, so that any CPU can test them.
#include "emulated_x86.h"
// The instructions come first.
#include "cpu/kernels/table.h"
#include "cpu/kernels/tiles.h"

namespace omni::cpu {

extern const Kernels kEmulatedAvx512 = make_table("emulated avx512_bf16");
extern const Kernels kEmulatedAmx = with_tiles<kEmulatedAvx512>("emulated amx");

}  // namespace omni::cpu
