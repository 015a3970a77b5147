// The threads that run a kernel together.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "runtime/tensor.h"

namespace boostr {

// Spins for some 20 microseconds, then yields: the awaited thread may need this very core.
template <class Done>
void wait_until(Done done) {
  for (int spins = 0; !done();) {
    if (spins == 1000) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

struct Range {
  Index begin, end;
};

// Part `part` of `parts` nearly equal ones of [0, count), cut at multiples of `unit`.
inline Range cut(Index count, Index part, Index parts, Index unit = 1) {
  const Index units = ceil_div(count, unit);
  return {std::min(units * part / parts * unit, count),
          std::min(units * (part + 1) / parts * unit, count)};
}

// One thread's handle on its team.
class Team {
 public:
  struct Shared {
    alignas(128) std::atomic<Index> arrivals{0};
    alignas(128) std::atomic<Index> tickets{0};
    std::atomic<const char*> error{nullptr};
  };

  Team(Shared& shared, int rank, int size) : rank(rank), size(size), shared_(shared) {}

  const int rank, size;

  void barrier() {
    if (size == 1) return;
    arrivals_ += size;
    shared_.arrivals.fetch_add(1, std::memory_order_acq_rel);
    wait_until([&] { return shared_.arrivals.load(std::memory_order_acquire) >= arrivals_; });
  }

  // This thread's fixed share of the work.
  Range share(Index count, Index unit = 1) const { return cut(count, rank, size, unit); }

  // Hands out tasks as threads come free, which evens out slow cores. Ends in a barrier.
  template <class Task>
  void for_each(Index count, Task task) {
    if (size == 1) {
      for (Index i = 0; i < count; ++i) task(i);
      return;
    }
    for (Index i; (i = shared_.tickets.fetch_add(1, std::memory_order_relaxed) - drawn_) < count;) {
      task(i);
    }
    drawn_ += count + size;  // each thread drew one ticket too many
    barrier();
  }

  // A team of this thread only, for work that it does within a task.
  Team alone() const { return Team(shared_, 0, 1); }

  // Reports bad data. The kernel must skip it, and still reach every barrier.
  void fail(const char* message) { shared_.error.store(message, std::memory_order_relaxed); }

 private:
  Shared& shared_;
  Index arrivals_ = 0, drawn_ = 0;
};

}  // namespace boostr
