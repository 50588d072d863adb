// The module for real cards: the kernels as nvcc compiled them.
#include "cuda/module.h"

asm(".pushsection .rodata\n"
    ".balign 64\n"
    "omni_cuda_image:\n"
    ".incbin \"" OMNI_CUDA_IMAGE
    "\"\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char omni_cuda_image[];

extern "C" [[gnu::visibility("default")]] const omni::cuda::Module omni_cuda_module = {
    OMNI_CUDA_INTERFACE, OMNI_CUDA_BUILT_FOR, omni_cuda_image};
