// Which libraries this processor and its operating system can run. Ask the portable library.
#include "runtime/processor.h"

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Returns whether this library has the code for matrix instructions. Allow them only if the
// processor supports "amx" or "i8mm", and not while a call runs.
extern "C" __attribute__((visibility("default"))) bool boostr_allow_matrix_instructions(
    bool allow) {
  boostr::matrix_instructions_allowed = allow;
#if defined(BOOSTR_AMX) || defined(BOOSTR_I8MM) || defined(BOOSTR_EMULATED)
  return true;
#else
  return false;
#endif
}

extern "C" __attribute__((visibility("default"))) bool boostr_supports(const char* isa) {
  const std::string_view name = isa;
#if defined(__x86_64__)
  const auto has = [](unsigned leaf, unsigned subleaf, int word, int bit) {
    unsigned words[4];  // eax, ebx, ecx, edx
    return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) &&
           (words[word] >> bit & 1);
  };
  __builtin_cpu_init();
  const bool f16c = has(1, 0, 2, 29);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  const bool vnni = avx512 && has(7, 0, 2, 11);
  if (name == "avx512vnni") return vnni;
  const bool bf16 = vnni && has(7, 1, 0, 5);
  if (name == "avx512bf16") return bf16;
#if defined(__linux__)
  if (name == "amx" && bf16 && has(7, 0, 3, 24) && has(7, 0, 3, 25)) {  // AMX-TILE and AMX-INT8
    // The system must save the tiles' shapes and data. Linux also kills a process that uses them
    // without asking first. Its answer holds for every thread, and for forked children.
    constexpr long kTileShapes = 17, kTileData = 18, kRequestPermission = 0x1023;
    unsigned saved, high;
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved >> kTileShapes & 1) && (saved >> kTileData & 1) &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }
#endif
#elif defined(__aarch64__)
  if (name == "neon") return true;
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (name == "neondot") return dot;
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  if (name == "i8mm") return dot && (getauxval(AT_HWCAP2) & kI8mm);
#elif defined(__APPLE__)
  if (name == "neondot") return true;  // every Mac with an Arm processor
#endif
#endif
  return name == "portable" || name == "emulated";
}
