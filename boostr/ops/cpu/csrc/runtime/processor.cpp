// Which libraries this processor and its operating system can run. Ask the portable library.
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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
  if (name == "avx512bf16") return vnni && has(7, 1, 0, 5);
#elif defined(__aarch64__)
  if (name == "neon") return true;
#if defined(__linux__)
  if (name == "neondot") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  if (name == "neondot") return true;  // every Mac with an Arm processor
#endif
#endif
  return name == "portable" || name == "emulated";
}
