// Counts the edges that a build with GCC's -fsanitize-coverage=trace-pc takes, in libFuzzer's form.
#include <cstdint>

extern "C" {

std::uint8_t counters[1 << 16];
std::uintptr_t places[2 << 16];  // libFuzzer wants an address and flags for each counter

void __sanitizer_cov_trace_pc() {
  const auto address = reinterpret_cast<std::uintptr_t>(__builtin_return_address(0));
  std::uint8_t& count = counters[address * 0x9e3779b97f4a7c15 >> 48];
  count += count < 255;
}
}
