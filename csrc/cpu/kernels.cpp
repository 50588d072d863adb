#include "cpu/kernels.h"

#include <cstdlib>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "base/error.h"

namespace omni::cpu {

extern const Kernels kAvx2, kAvxVnni, kAvx512, kAvx512Bf16, kNeon, kNeonDot, kNeonI8mm;
const Kernels& amx_kernels();

namespace {

// Linux lends the tile registers only to a process that asks. It refuses if a thread's signal stack
// is too small to hold them.
[[maybe_unused]] bool may_use_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kFeatures = 1 << 22 | 1 << 24 | 1 << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kFeatures) == kFeatures &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma") && HAS("f16c");
  const bool avx512 =
      avx2 && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq") && HAS("avx512vnni");
  const bool bf16 = avx512 && HAS("avx512bf16");
  if (bf16 && may_use_tiles()) found.push_back(&amx_kernels());
  if (bf16) found.push_back(&kAvx512Bf16);
  if (avx512) found.push_back(&kAvx512);
  if (avx2 && HAS("avxvnni")) found.push_back(&kAvxVnni);
  if (avx2) found.push_back(&kAvx2);
#undef HAS
#elif defined(__aarch64__)
#ifdef __APPLE__
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP, i8mm = getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#endif
  if (dot && i8mm) found.push_back(&kNeonI8mm);
  if (dot) found.push_back(&kNeonDot);
  found.push_back(&kNeon);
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

std::string_view default_isa() {
  const char* setting = std::getenv("OMNI_CPP_ISA");
  return setting && *setting ? setting : available_isas().front();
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
