#include "cpu/kernels.h"

#include "base/error.h"

namespace omni::cpu {

extern const Kernels kAvx2, kAvxVnni, kAvx512, kAvx512Bf16;

namespace {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma") && HAS("f16c");
  const bool avx512 =
      avx2 && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq") && HAS("avx512vnni");
  if (avx512 && HAS("avx512bf16")) found.push_back(&kAvx512Bf16);
  if (avx512) found.push_back(&kAvx512);
  if (avx2 && HAS("avxvnni")) found.push_back(&kAvxVnni);
  if (avx2) found.push_back(&kAvx2);
#undef HAS
#endif
  return found;
}

}  // namespace

std::vector<std::string_view> available_isas() {
  std::vector<std::string_view> names;
  for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
  names.push_back("scalar");
  return names;
}

const Kernels* kernels_for(std::string_view isa) {
  std::string choices;
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels->name == isa) return kernels;
    choices += join_text(kernels->name, ", ");
  }
  OMNI_REQUIRE(isa == "scalar", kDevice, "this CPU cannot run the instruction set '", isa,
               "'; unset OMNI_CPP_ISA or choose from ", choices, "scalar");
  return nullptr;
}

}  // namespace omni::cpu
