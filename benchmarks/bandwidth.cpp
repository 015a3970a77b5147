// Prints the best rate, in bytes a second, at which the given number of threads read 1 GiB.
// A core keeps more reads in flight over several streams in huge pages than torch's sum does, and
// decode kernels read that way, so this is their real limit.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

constexpr size_t kBytes = size_t{1} << 30, kHugePage = size_t{2} << 20, kLineWords = 8;
std::atomic<uint64_t> checksum;  // keeps the compiler from dropping the reads

// Reads a word from each cache line of `streams` runs of `words`, prefetching `ahead` lines.
void read_lines(const uint64_t* data, size_t streams, size_t words, size_t ahead) {
  uint64_t seen = 0;
  for (size_t at = 0; at < words; at += kLineWords) {
    for (size_t stream = 0; stream < streams; stream++) {
      const uint64_t* line = data + stream * words + at;
      if (ahead) __builtin_prefetch(line + ahead * kLineWords);
      seen ^= *line;
    }
  }
  checksum ^= seen;
}

double rate(const uint64_t* data, size_t threads, size_t streams, size_t ahead) {
  // A length that is not a power of two puts the streams in different cache sets.
  const size_t words = (kBytes / 64 / threads / streams - 67) * kLineWords;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> readers;
  for (size_t thread = 0; thread < threads; thread++) {
    readers.emplace_back(read_lines, data + thread * streams * words, streams, words, ahead);
  }
  for (auto& reader : readers) reader.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return static_cast<double>(threads * streams * words * sizeof(uint64_t)) / seconds.count();
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count == 2 ? std::atoi(arguments[1]) : 0;
  if (threads < 1) return std::fputs("usage: bandwidth THREADS\n", stderr), 2;
  auto* data = static_cast<uint64_t*>(std::aligned_alloc(kHugePage, kBytes));
  if (!data) return std::fputs("cannot allocate 1 GiB\n", stderr), 1;
#ifdef MADV_HUGEPAGE
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, kBytes);
  double best = 0;
  for (int repeat = 0; repeat < 3; repeat++) {
    for (size_t streams : {1, 2, 4, 8, 16}) {
      for (size_t ahead : {0, 8, 16}) best = std::max(best, rate(data, threads, streams, ahead));
    }
  }
  std::printf("%.0f\n", best);
}
